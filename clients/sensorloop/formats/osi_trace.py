"""ASAM OSI traces: `.osi` files, plain or compressed, MCAP files, and recordings."""

import gzip
import lzma
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import Error, InvalidError, file_errors
from sensorloop.formats import osi_mcap
from sensorloop.formats.folders import is_recording
from sensorloop.formats.osi_messages import (
    TRUTHS,
    TYPES,
    MessageType,
    nanoseconds,
    type_in,
    types_that_fit,
)
from sensorloop.protobuf import parse

# The first frames of a trace may hold too little to tell its type by.
FRAMES_TO_TELL = 3

_LENGTH = struct.Struct("<I")
_XZ, _GZIP = b"\xfd7zXZ\0", b"\x1f\x8b\x08"


class Trace(NamedTuple):
    """The messages of one type in a file. It can be read any number of times."""

    path: Path
    channel: str
    """The topic in an MCAP file or a recording, and otherwise empty."""
    type: MessageType
    read: Callable[[], Iterator[bytes]]
    """Gives the serialized messages. A file that ends inside one raises when that is reached."""

    def messages(self) -> Iterator[Any]:
        return self.map(partial(parse, self.type))

    def map(self, work: Callable[[bytes], Any]) -> Iterator[Any]:
        """The result of `work` for each message. Its errors get the file and the frame."""
        for frame, data in enumerate(self.read(), 1):
            try:
                result = work(data)
            except Error as error:
                raise type(error)(f"{self.path}, frame {frame}: {error}") from None
            yield result


def traces_in(
    path: str | Path, likely: Sequence[MessageType] = (), frames_to_tell: int = FRAMES_TO_TELL
) -> list[Trace]:
    """One for a `.osi` file, whose type is told by its content, or one for each OSI channel."""
    path = Path(path)
    if path.is_fifo() or path.is_char_device():
        raise InvalidError(f"{path} is a pipe or a device; a trace has to be a file")
    if is_recording(path):
        return _recorded(path)
    with file_errors(path), path.open("rb") as file:
        if file.read(len(osi_mcap.MAGIC)) == osi_mcap.MAGIC:
            return [
                Trace(path, topic, kind, partial(osi_mcap.read_channel, path, topic))
                for topic, kind in osi_mcap.channels_in(path).items()
            ]
    with closing(_read_frames(path)) as frames:
        first = list(islice(frames, frames_to_tell))
    if not first:
        raise InvalidError(f"{path} is empty")
    fitting = types_that_fit(first) or types_that_fit(first[:1])
    if not fitting:
        raise InvalidError(f"{path} is no OSI trace: its frames are no OSI messages")
    # A name can be wrong, so like `likely` it only decides between types that fit equally.
    named = [TYPES.get(word) for word in re.split(r"[_.]", path.name.lower())]
    kind = next(kind for kind in (*named, *likely, *fitting) if kind and kind in fitting)
    return [Trace(path, "", kind, partial(_read_frames, path))]


def on_channel(traces: list[Trace], channel: str) -> list[Trace]:
    """Those of one file that have the topic `channel`; all if that is empty."""
    if channel and channel not in (topics := [trace.channel for trace in traces]):
        has = f"it has {', '.join(topics)}" if any(topics) else "only MCAP files have channels"
        raise InvalidError(f"{traces[0].path} has no channel {channel!r}; {has}")
    return [trace for trace in traces if channel in ("", trace.channel)]


def open_traces(path: str | Path, wanted: Sequence[MessageType], channel: str = "") -> list[Trace]:
    """The file's traces of the first `wanted` type that it has."""
    traces = on_channel(traces_in(path, wanted), channel)
    for kind in wanted:
        if found := [trace for trace in traces if trace.type is kind]:
            return found
    holds = " and ".join(sorted({trace.type.__name__ for trace in traces}))
    raise InvalidError(f"{path} holds {holds}, not {' or '.join(t.__name__ for t in wanted)}")


def open_trace(path: str | Path, wanted: Sequence[MessageType], channel: str = "") -> Trace:
    """The same, where there has to be just one."""
    first, *others = traces = open_traces(path, wanted, channel)
    if others:
        some = ", ".join(trace.channel for trace in traces)
        raise InvalidError(f"{path} has several channels; set --channel to one of: {some}")
    return first


def read_ground_truth(path: str | Path) -> Iterator[GroundTruth]:
    """The frames of a GroundTruth trace, or the ground truth within a SensorView trace."""
    for message in open_trace(path, TRUTHS).messages():
        if isinstance(message, GroundTruth):
            yield message
            continue
        truth = message.global_ground_truth
        if message.HasField("host_vehicle_id"):
            truth.host_vehicle_id.CopyFrom(message.host_vehicle_id)
        if nanoseconds(message.timestamp) and not nanoseconds(truth.timestamp):
            truth.timestamp.CopyFrom(message.timestamp)
        yield truth


def is_mcap(path: Path) -> bool:
    return path.suffix.lower() == ".mcap"


@contextmanager
def write_trace(path: str | Path) -> Iterator[Callable[[str, MessageType, bytes], None]]:
    """Gives a function that takes a channel, a type and a serialized message.

    The name's ending decides the format: `.mcap`, `.xz`, `.gz`, or else a plain `.osi` file. Only
    MCAP holds more than one channel.
    """
    path = Path(path)
    with ExitStack() as stack:
        stack.enter_context(file_errors(path))
        file: IO[bytes] | Any = stack.enter_context(path.open("wb"))
        if is_mcap(path):
            yield stack.enter_context(closing(osi_mcap.McapWriter(file))).write
            return
        if path.suffix.lower() == ".xz":
            file = stack.enter_context(lzma.open(file, "wb", preset=1))
        elif path.suffix.lower() == ".gz":
            # With no name and no time in it, the same messages give the same file.
            file = stack.enter_context(gzip.GzipFile("", "wb", 3, file, mtime=0))
        held: dict[str, MessageType] = {}

        def write(channel: str, kind: MessageType, data: bytes) -> None:
            if held.setdefault(channel, kind) is not kind or len(held) > 1:
                raise InvalidError(f"{path} holds one channel of one type; .mcap holds several")
            file.write(_LENGTH.pack(len(data)) + data)

        yield write


def _recorded(path: Path) -> list[Trace]:
    from sensorloop.rec.recording import Recording

    def read(name: str) -> Iterator[bytes]:
        return (bytes(sample.payload) for sample in recording.samples(name))

    recording = Recording(path)
    traces = [
        Trace(path, total.channel.name, kind, partial(read, total.channel.name))
        for total in recording.summary()
        if total.count and (kind := type_in(total.channel))
    ]
    if not traces:
        raise InvalidError(f"{path} has no OSI messages")
    return traces


def _read_frames(path: Path) -> Any:
    with file_errors(path), path.open("rb") as raw:
        # By content, since esmini writes gzip under a plain .osi name.
        magic = raw.peek(len(_XZ))
        file = lzma.open(raw) if magic.startswith(_XZ) else raw  # noqa: SIM115
        file = gzip.open(raw) if magic.startswith(_GZIP) else file  # type: ignore[assignment]  # noqa: SIM115
        for frame in count(1):
            try:
                if not (head := file.read(_LENGTH.size)):
                    return
                (size,) = _LENGTH.unpack(head)
                if size > MAX_PAYLOAD_BYTES:
                    fault = "no OSI trace" if frame == 1 else "damaged"
                    raise InvalidError(f"{path} is {fault}: frame {frame} claims {size} bytes")
                if len(message := file.read(size)) < size:
                    raise EOFError
            except (EOFError, struct.error):
                raise InvalidError(f"{path} is cut off in frame {frame}") from None
            except (lzma.LZMAError, zlib.error, gzip.BadGzipFile) as error:
                raise InvalidError(f"{path} is damaged in frame {frame}: {error}") from None
            yield message
