"""The one place where errors become gRPC status codes, and where calls are counted."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from prometheus_client import Counter

from sensorloop.bus.endpoint import OWN_ERROR_KEY
from sensorloop.errors import Error

log = logging.getLogger(__name__)

CALLS = Counter("sensorloop_calls", "gRPC calls that have ended.", ["method", "code"])
_CODES = {code.value[0]: code for code in grpc.StatusCode}

Context = grpc.aio.ServicerContext[Any, Any]


class StatusInterceptor(grpc.aio.ServerInterceptor):
    """Wraps sensorloop's own methods: coroutines, and asynchronous generators for streams."""

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        handler, method = await continuation(details), details.method
        if handler is None or not method.startswith("/sensorloop."):
            return handler

        async def answer(request: Any, context: Context) -> Any:
            async with _status(method, context):
                return await handler.unary_unary(request, context)

        async def stream(request: Any, context: Context) -> AsyncIterator[Any]:
            responses = (handler.unary_stream or handler.stream_stream)(request, context)
            async with _status(method, context), aclosing(responses):
                async for response in responses:
                    yield response

        if not handler.response_streaming:
            return handler._replace(unary_unary=answer)
        shape = "stream_stream" if handler.request_streaming else "unary_stream"
        return handler._replace(**{shape: stream})


@asynccontextmanager
async def _status(method: str, context: Context) -> AsyncIterator[None]:
    code = grpc.StatusCode.CANCELLED
    try:
        yield
        code = grpc.StatusCode.OK
    except Error as error:
        code = _CODES[error.code]
        await context.abort(code, str(error), ((OWN_ERROR_KEY, type(error).__name__),))
    except Exception as error:
        log.exception("%s failed", method)
        code = grpc.StatusCode.INTERNAL
        await context.abort(code, f"{type(error).__name__}: {error}")
    finally:
        CALLS.labels(method, code.name).inc()
