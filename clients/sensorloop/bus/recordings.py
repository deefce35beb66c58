"""One recorder service's recordings."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from sensorloop.bus.endpoint import CALL_SECONDS, Endpoint
from sensorloop.bus.jobs import SLOW_CALL_SECONDS
from sensorloop.bus.remote_writer import RemoteWriter, attached, marked, tagged
from sensorloop.drafts import drafted_folder
from sensorloop.errors import InvalidError
from sensorloop.job import checked_job_name, parse
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop.v1.recorder_pb2_grpc import RecorderServiceStub


class OwnRecordings:
    """Those of one host. Descriptions are the API's messages, in recorder.proto."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def writer(self, name: str, **settings: Any) -> RemoteWriter:
        """Records what this program sends, without the bus."""
        job = parse(settings, pb.RecordJob(), f"the recording {name!r}")
        return RemoteWriter(self._endpoint, _checked(name), job)

    def list(
        self,
        tags: Mapping[str, str] | None = None,
        *,
        channels: str | Iterable[str] = (),
        since_ns: int | None = None,
        until_ns: int | None = None,
        all_hosts: bool = False,
    ) -> list[pb.RecordingInfo]:
        """Oldest first: those with the `tags`, and a channel for each pattern, in a span of time.

        An empty value of a tag stands for any. Times are the host's, since 1970.
        """
        patterns = [channels] if isinstance(channels, str) else [*channels]
        query = {"tags": tags, "channels": patterns, "since_ns": since_ns, "until_ns": until_ns}
        request = parse(query | {"all_hosts": all_hosts}, pb.ListRecordingsRequest(), "the search")
        with self._stub() as stub:
            return list(stub.ListRecordings(request, timeout=SLOW_CALL_SECONDS).recordings)

    def rebuild_catalog(self) -> int:
        """Makes this host's part of the catalog anew from its files. Returns how many there are."""
        with self._stub() as stub:
            request = pb.RebuildCatalogRequest()
            return stub.RebuildCatalog(request, timeout=SLOW_CALL_SECONDS).recordings

    def describe(self, name: str) -> pb.RecordingInfo:
        request = pb.DescribeRecordingRequest(name=_checked(name))
        with self._stub() as stub:
            return stub.DescribeRecording(request, timeout=SLOW_CALL_SECONDS).recording

    def download(
        self,
        name: str,
        folder: str | os.PathLike[str],
        progress: Callable[[int], None] = lambda _: None,
    ) -> Path:
        """Copies a recording's files into a new `folder`, which is there only once it is whole."""
        request, target = pb.DownloadRecordingRequest(name=_checked(name)), Path(folder)
        with drafted_folder(target) as draft, self._stub() as stub:
            for file, chunks in groupby(stub.DownloadRecording(request), lambda c: c.file):
                if "/" in file or not file.endswith(".rec"):
                    raise InvalidError(f"the recorder sent a file {file!r:.200}")
                with (draft / file).open("xb") as out:
                    for chunk in chunks:
                        progress(out.write(chunk.data))
                    out.flush()
                    # The original may well be deleted next.
                    os.fsync(out.fileno())
        return target

    def delete(self, name: str) -> None:
        request = pb.DeleteRecordingRequest(name=_checked(name))
        with self._stub() as stub:
            stub.DeleteRecording(request, timeout=SLOW_CALL_SECONDS)

    def mark(
        self, recording: str, name: str, /, host_time_ns: int | None = None, **details: Any
    ) -> str:
        """Notes an event. Returns the recording that keeps it, which for a ring is a new one."""
        return self.place_mark(recording, name, details, host_time_ns)

    def place_mark(
        self, recording: str, name: str, details: Mapping[str, Any], host_time_ns: int | None = None
    ) -> str:
        """As `mark`, for details of any name."""
        return self._annotate(recording, marked(name, host_time_ns, details))

    def tag(self, recording: str, tags: Mapping[str, str | None]) -> None:
        """Sets tags, and removes those that are None."""
        self._annotate(recording, tagged(tags))

    def attach(self, recording: str, name: str, content: bytes, media_type: str = "") -> None:
        self._annotate(recording, attached(name, content, media_type))

    def flush(self, name: str) -> int:
        """Returns when all that the bus has for the recording is on the disk, with that count."""
        request = pb.FlushRecordingRequest(name=_checked(name))
        with self._stub() as stub:
            return stub.FlushRecording(request, timeout=SLOW_CALL_SECONDS).durable_samples

    def status(self) -> pb.GetRecorderStatusResponse:
        """The disk, the seal, the clocks, and how much of each recording is on the disk."""
        with self._stub() as stub:
            return stub.GetRecorderStatus(pb.GetRecorderStatusRequest(), timeout=CALL_SECONDS)

    def _annotate(self, name: str, added: pb.Annotations) -> str:
        request = pb.AnnotateRecordingRequest(name=_checked(name), annotations=added)
        with self._stub() as stub:
            return stub.AnnotateRecording(request, timeout=SLOW_CALL_SECONDS).name

    @contextmanager
    def _stub(self) -> Iterator[RecorderServiceStub]:
        with self._endpoint.service("recorder") as channel:
            yield RecorderServiceStub(channel)


def _checked(name: str) -> str:
    return checked_job_name(name, "recording")
