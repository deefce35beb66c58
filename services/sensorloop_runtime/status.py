"""The one place where errors become gRPC status codes, and where calls are counted."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

import grpc
from prometheus_client import Counter

from sensorloop.bus.endpoint import OWN_ERROR_KEY
from sensorloop.errors import Error, LimitError

log = logging.getLogger(__name__)

CALLS = Counter("sensorloop_calls", "gRPC calls that have ended.", ["method", "code"])
_CODES = {code.value[0]: code for code in grpc.StatusCode}

Context = grpc.aio.ServicerContext[Any, Any]


class StatusInterceptor(grpc.aio.ServerInterceptor):
    """Wraps sensorloop's own methods: coroutines, and asynchronous generators for streams."""

    def __init__(self, max_streams: int) -> None:
        self._max_streams, self._streams = max_streams, 0
        self.raw_methods: set[str] = set()
        """Those that take and give their messages as bytes."""

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        handler, method = await continuation(details), details.method
        if handler is None or not method.startswith("/sensorloop."):
            return handler
        if method.rpartition("/")[2] in self.raw_methods:
            handler = handler._replace(request_deserializer=None, response_serializer=None)

        async def answer(request: Any, context: Context) -> Any:
            async with reported(method, context):
                return await handler.unary_unary(request, context)

        async def stream(request: Any, context: Context) -> AsyncIterator[Any]:
            responses = (handler.unary_stream or handler.stream_stream)(request, context)
            async with reported(method, context), aclosing(responses):
                with self._counted():
                    async for response in responses:
                        yield response

        if not handler.response_streaming:
            return handler._replace(unary_unary=answer)
        shape = "stream_stream" if handler.request_streaming else "unary_stream"
        return handler._replace(**{shape: stream})

    @contextmanager
    def _counted(self) -> Iterator[None]:
        """Streams last, and must leave room for the calls that look at them and stop them."""
        if self._streams >= self._max_streams:
            raise LimitError(f"the service has {self._max_streams} streams open, its limit")
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1


@asynccontextmanager
async def reported(method: str, context: Context) -> AsyncIterator[None]:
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
