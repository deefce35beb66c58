"""PreprocessService over gRPC."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sensorloop.errors import InvalidError, LimitError
from sensorloop.sample import Sample
from sensorloop.v1 import preprocess_pb2 as pb
from sensorloop.v1 import preprocess_pb2_grpc as rpc
from sensorloop_preprocess import job
from sensorloop_preprocess.plan import Finder, Plan
from sensorloop_preprocess.preprocessor import Preprocessor
from sensorloop_runtime.host import Host
from sensorloop_runtime.inline import declared_channel, fill_derived, inline_samples
from sensorloop_runtime.job_servicer import offer_jobs
from sensorloop_runtime.status import Context

if TYPE_CHECKING:
    from sensorloop_preprocess.stream import Stream

# Each holds a camera's tables and buffers, about 60 MB at 1080p.
MAX_CALLS = 64


class PreprocessServicer(rpc.PreprocessServiceServicer):
    def __init__(self, preprocessor: Preprocessor, find: Finder) -> None:
        self._preprocessor, self._find = preprocessor, find
        self._calls = asyncio.Semaphore(MAX_CALLS)

    async def Preprocess(
        self, requests: AsyncIterator[pb.PreprocessRequest], _: Context
    ) -> AsyncIterator[pb.PreprocessResponse]:
        requests = aiter(requests)
        if not (first := await anext(requests, None)):
            return
        camera = declared_channel(first)
        if self._calls.locked():
            raise LimitError(f"{MAX_CALLS} streams are open, which is the limit")
        async with self._calls:
            stream = await asyncio.to_thread(self._open, first.chain)
            async for frame in inline_samples(camera, first, requests):
                for response in await asyncio.to_thread(_responses, stream, frame):
                    yield response
            stream.finish()

    async def GetPreprocessStatus(
        self, request: pb.GetPreprocessStatusRequest, _: Context
    ) -> pb.GetPreprocessStatusResponse:
        return await asyncio.to_thread(self._preprocessor.status)

    def _open(self, chain: pb.PreprocessChain) -> "Stream":
        return self._preprocessor.stream(Plan.of(chain, self._find), to_host=True)


def _responses(stream: "Stream", frame: Sample) -> list[pb.PreprocessResponse]:
    if not (made := stream.feed(frame)):
        return []
    responses = []
    for name, array in made.arrays.items():
        channel = stream.channels[name]
        response = pb.PreprocessResponse(output=name, channel=channel.to_proto())
        fill_derived(response.batch, made.source, array.tobytes())
        responses.append(response)
    return responses


def _calibration_in(folder: Path, name: str) -> Path:
    """A client gets to read no other file through the service."""
    if Path(name).is_absolute() or ".." in Path(name).parts or not name.isprintable():
        raise InvalidError(f"undistort.calibration names a file in {folder}, unlike {name!r:.200}")
    return folder / name


async def install(host: Host) -> None:
    backend = host.settings.preprocess.backend
    preprocessor = Preprocessor(backend)
    # Where the CPU is there to fall back on, nobody waits for a GPU's self-test but its first user.
    choice = asyncio.create_task(asyncio.to_thread(preprocessor.status))
    host.resources.callback(choice.cancel)
    if backend == "cuda":
        await choice
    find = partial(_calibration_in, host.settings.data / "calibrations")
    servicer = PreprocessServicer(preprocessor, find)
    host.offer(rpc.add_PreprocessServiceServicer_to_server, servicer, pb.DESCRIPTOR)
    await offer_jobs(host, partial(job.start, preprocessor, find))
