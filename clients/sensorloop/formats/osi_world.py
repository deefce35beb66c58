"""What a stream of OSI ground truth says about the world, with its static content remembered."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.columns import Table, cut
from sensorloop.columns.reader import canonical
from sensorloop.errors import InvalidError
from sensorloop.formats import osi_tables
from sensorloop.formats.osi_messages import TRUTHS, MessageType, types_that_fit
from sensorloop.formats.osi_tables import STATIC
from sensorloop.geometry import Boxes, Floats, Pose, rotation_of
from sensorloop.protobuf import parse

MAX_SECONDS = 2**62 // 10**9
CANDIDATES_SHOWN = 20

_READERS = {t: (osi_tables.moving_reader(t), osi_tables.frame_reader(t)) for t in TRUTHS}
_INVALID_ID = -1
_NOTHING_STATIC = (0,) * len(STATIC)


class Section:
    """One static field of GroundTruth. It stays the same object while its bytes stay the same."""

    def __init__(self, name: str, sent: bytes = b"") -> None:
        self.name, self.sent = name, sent
        self.truth: GroundTruth = canonical(GroundTruth, sent)
        """A message with this field alone."""
        self.data = self.truth.SerializeToString()
        """What the tables' spans refer to."""

    @cached_property
    def items(self) -> Table:
        return osi_tables.ITEMS[self.name].read(self.data, len(getattr(self.truth, self.name)))[1]

    @cached_property
    def parts(self) -> Table:
        """The points of its lines or outlines, or its supplementary signs."""
        return osi_tables.PARTS[self.name].read(self.data)[1]


NOTHING = {name: Section(name) for name in STATIC}
"""The static content of a world that has none."""


class World(NamedTuple):
    """One frame, in global coordinates."""

    time_ns: int
    data: bytes
    """What the spans of `moving` refer to."""
    moving: Table
    host: int
    """Its row in `moving`."""
    static: Mapping[str, Section]
    """The same object for as long as no section changes."""
    view: SensorView | None
    """The mounting position and the host's own data, if the frame came as a SensorView."""

    def vehicle_frame(self) -> Pose:
        """The host's frame, which starts at the centre of its rear axle."""
        host = self.moving[self.host]
        body = Pose(columns(host, "x y z"), rotation_of(columns(host, "roll pitch yaw")))
        return body.then(Pose(columns(host, "rear_x rear_y rear_z"), np.eye(3)))


class WorldStream:
    """Reads the frames of one simulation, in their order.

    The host's id and each static section hold until a frame brings others. Only a simulator that
    has been repeating a section, and goes on naming its host, removes it by leaving it out.
    """

    def __init__(self, host_id: int | None = None) -> None:
        self._chosen = host_id is not None
        self.host_id = None if host_id is None else int(np.uint64(host_id).astype(np.int64))
        self._host, self._expected = 0, 1
        self.static: Mapping[str, Section] = NOTHING
        self._sent = self._sent_before = _NOTHING_STATIC
        self._named = False

    def read(self, data: bytes, kind: MessageType = GroundTruth) -> World:
        """`kind` is GroundTruth or SensorView. A frame with no host still leaves its content."""
        before = self.static, self.host_id
        try:
            return self._read(data, kind)
        except InvalidError:
            if (fitting := types_that_fit([data])) and kind not in fitting:
                self.static, self.host_id = before
                found, wanted = fitting[0].DESCRIPTOR.full_name, kind.DESCRIPTOR.full_name
                raise InvalidError(f"the message is an {found}, not an {wanted}") from None
            raise

    def relies_on_memory(self) -> bool:
        """Whether the last frame left out what an earlier one had said."""
        sections = zip(self._sent, self.static.values(), strict=True)
        return not self._named or any(section.sent and not span for span, section in sections)

    def remembered(self) -> bytes:
        """A GroundTruth with the host's id and the static content, for `recall`."""
        host = {} if self.host_id is None else {"value": self.host_id % 2**64}
        named = GroundTruth(host_vehicle_id=host or None).SerializeToString()
        return b"".join([named, *(section.data for section in self.static.values())])

    def recall(self, remembered: bytes) -> None:
        data, (frame,) = _READERS[GroundTruth][1].read(remembered)
        self.static = {name: Section(name, cut(data, frame[name])) for name in STATIC}
        if frame["named"] and not self._chosen:
            self.host_id = int(frame["host"])

    def _read(self, data: bytes, kind: MessageType) -> World:
        read_moving, read_frame = _READERS[kind]
        data, moving = read_moving.read(data, self._expected)
        regular, frames = read_frame.read(data)
        if regular is not data:
            return self._read(regular, kind)
        frame = frames.item()
        inner, outer, about_the_view, sent = frame[:4], frame[4:8], frame[8:10], frame[10:]
        seconds, nanos, named, host_id = inner
        view = None
        if kind is SensorView:
            view = parse(SensorView, b"".join(cut(data, span) for span in about_the_view))
            seconds, nanos = (seconds, nanos) if seconds or nanos else outer[:2]
            if outer[2] and outer[3] != _INVALID_ID:
                named, host_id = outer[2:]
        if abs(seconds) > MAX_SECONDS:
            raise InvalidError(f"the timestamp of {seconds} s is beyond {MAX_SECONDS} s")
        named = named and host_id != _INVALID_ID
        if named and not self._chosen:
            self.host_id = host_id
        if sent != _NOTHING_STATIC or self._sent != _NOTHING_STATIC:
            self.static = self._updated(data, sent, bool(named))
        self._sent_before, self._sent, self._named = self._sent, sent, bool(named)
        host = self._host = self._row_of(self.host_id, moving["id"])
        self._expected = len(moving) + 8
        return World(seconds * 10**9 + nanos, data, moving, host, self.static, view)

    def _row_of(self, host_id: int | None, ids: Table) -> int:
        if self._host < len(ids) and ids.item(self._host) == host_id:
            return self._host
        if host_id is not None and len(rows := np.flatnonzero(ids == host_id)):
            return int(rows[0])
        if not len(ids):
            raise InvalidError("the ground truth has no moving object, and so no host")
        cause = "names no host" if host_id is None else f"lacks its host, {host_id % 2**64}"
        some = ", ".join(map(str, ids[:CANDIDATES_SHOWN].astype(np.uint64)))
        more = f" and {len(ids) - CANDIDATES_SHOWN} more" if len(ids) > CANDIDATES_SHOWN else ""
        raise InvalidError(
            f"the ground truth {cause}; set --host-id, or a rig's host_id, to one of: {some}{more}"
        )

    def _updated(self, data: bytes, sent: tuple[int, ...], named: bool) -> Mapping[str, Section]:
        changed = {}
        for name, span, last, before in zip(STATIC, sent, self._sent, self._sent_before):  # noqa: B905
            if span:
                if (content := cut(data, span)) != self.static[name].sent:
                    changed[name] = Section(name, content)
            elif named and last and before:
                changed[name] = NOTHING[name]
        return {**self.static, **changed} if changed else self.static


def detected(sensor_data: bytes, field: str) -> Table:
    """The moving or stationary objects of a serialized SensorData, as a DETECTED table."""
    return osi_tables.DETECTIONS[field].read(sensor_data, 64)[1]


def columns(table: Any, names: str) -> Floats:
    """Some columns of a table, or of one row, along the last axis."""
    return np.stack([table[name] for name in names.split()], -1, dtype=np.float64)


def boxes_of(things: Table) -> Boxes:
    rotations = rotation_of(columns(things, "roll pitch yaw"))
    return Boxes(columns(things, "x y z"), rotations, columns(things, "length width height"))
