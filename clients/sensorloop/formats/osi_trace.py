"""ASAM OSI trace files: each message after its length, plain or compressed."""

import gzip
import lzma
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from google.protobuf.message import DecodeError
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.encodings import MAX_PAYLOAD_BYTES
from sensorloop.errors import InvalidError, file_errors

_LENGTH = struct.Struct("<I")
# By content, since esmini writes gzip under a plain .osi name.
_XZ, _GZIP = b"\xfd7zXZ\0", b"\x1f\x8b\x08"


def read_messages(path: Path) -> Iterator[bytes]:
    """The serialized messages. A file that ends inside one is an error, not a shorter trace."""
    with file_errors(path), path.open("rb") as raw:
        magic = raw.peek(len(_XZ))
        file = lzma.open(raw) if magic.startswith(_XZ) else raw  # noqa: SIM115
        file = gzip.open(raw) if magic.startswith(_GZIP) else file  # type: ignore[assignment]  # noqa: SIM115
        for frame in count(1):
            try:
                if not (head := file.read(_LENGTH.size)):
                    return
                (size,) = _LENGTH.unpack(head)
                if size > MAX_PAYLOAD_BYTES:
                    raise InvalidError(f"{path} is no OSI trace: frame {frame} claims {size} bytes")
                if len(message := file.read(size)) < size:
                    raise EOFError
            except (EOFError, struct.error):
                raise InvalidError(f"{path} is cut off in frame {frame}") from None
            except (lzma.LZMAError, zlib.error, gzip.BadGzipFile) as error:
                raise InvalidError(f"{path} is damaged in frame {frame}: {error}") from None
            yield message


def read_ground_truth(path: Path) -> Iterator[GroundTruth]:
    """The frames of a GroundTruth trace, or the ground truth within a SensorView trace."""
    parse = None
    for frame, message in enumerate(read_messages(path), 1):
        if parse is None:
            # Nothing names the type, and the wrong one parses too, as a frame without vehicles.
            parse = next(
                (p for p in (GroundTruth.FromString, _from_view) if _fits(p, message)), None
            )
            if parse is None:
                raise InvalidError(
                    f"{path} holds neither GroundTruth nor SensorView with a vehicle"
                )
        try:
            yield parse(message)
        except DecodeError:
            raise InvalidError(f"{path}: frame {frame} is not an OSI message") from None
    if parse is None:
        raise InvalidError(f"{path} is empty")


def _from_view(message: bytes) -> GroundTruth:
    view = SensorView.FromString(message)
    truth = view.global_ground_truth
    if view.HasField("host_vehicle_id") and not truth.HasField("host_vehicle_id"):
        truth.host_vehicle_id.CopyFrom(view.host_vehicle_id)
    if not truth.HasField("timestamp"):
        truth.timestamp.CopyFrom(view.timestamp)
    return truth


def _fits(parse: Callable[[bytes], GroundTruth], message: bytes) -> bool:
    with suppress(DecodeError):
        return any(vehicle.base.HasField("position") for vehicle in parse(message).moving_object)
    return False
