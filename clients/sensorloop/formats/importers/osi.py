"""OSI traces, plain or compressed."""

from pathlib import Path

from google.protobuf.message import DecodeError

from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import InvalidError
from sensorloop.formats.importers.intake import CUT_OFF, Intake
from sensorloop.formats.importers.source import Source, as_name
from sensorloop.formats.osi_messages import osi_channel, time_reader
from sensorloop.formats.osi_trace import Trace, traces_in


def read(source: Source, intake: Intake) -> None:
    if not (trace := _trace(source.path)):
        intake.note("it is cut off in frame 1")
        intake.skip(CUT_OFF, source.path.stat().st_size)
        return
    name = source.stem if source.name else as_name(source.stem.removesuffix(".osi"))
    inlet, time_of = intake.inlet(osi_channel(name, trace.type)), time_reader(trace.type)
    frames = trace.read()
    while True:
        try:
            frame = next(frames)
        except StopIteration:
            return
        except InvalidError as error:
            intake.note(str(error).removeprefix(f"{source.path} ").replace("is ", "it is ", 1))
            intake.skip("frames that are cut off or damaged, at least")
            return
        try:
            intake.add(inlet, time_of(frame), frame)
        except DecodeError:
            intake.skip(f"frames that are no {trace.type.__name__}")


def _trace(path: Path) -> Trace | None:
    try:
        return traces_in(path)[0]
    except InvalidError:
        size = path.stat().st_size
        with path.open("rb") as file:
            if size - 4 < int.from_bytes(file.read(4), "little") <= MAX_PAYLOAD_BYTES:
                return None
        return traces_in(path, frames_to_tell=1)[0]
