"""Checking a stream of OSI messages, with the findings grouped by rule and field."""

import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from google.protobuf.message import DecodeError
from osi3.osi_object_pb2 import MovingObject

from sensorloop.formats.osi_messages import (
    INVALID_ID,
    OSI_VERSION,
    MessageType,
    nanoseconds,
    version_text,
)
from sensorloop_osi import rules

ERROR, WARNING = "error", "warning"
PROBABILITY_TOLERANCE = 1e-3

_LISTS = (
    "moving_object",
    "stationary_object",
    "traffic_sign",
    "traffic_light",
    "road_marking",
    "lane_boundary",
    "lane",
    "occupant",
)
_STATIC = frozenset(_LISTS) - {"moving_object"}


@dataclass
class Finding:
    severity: str
    rule: str
    field: str
    message: str
    """Of the first case."""
    first_frame: int
    last_frame: int
    count: int = 0


class Validator:
    """Takes the messages of one trace, in their order. Frames count from 1."""

    def __init__(self, kind: MessageType) -> None:
        self._kind = kind
        self._findings: dict[tuple[str, str, str], Finding] = {}
        self.frames = 0
        self.version = ""
        # Sensors that share a trace each keep their own time.
        self._times: dict[int, int] = {}
        self._host: int | None = None
        self._in_truth = False
        self._reports = 0
        self._sound: set[tuple[str, bytes]] = set()
        self._was_sound = self._sound

    def findings(self) -> list[Finding]:
        """Errors first."""
        return sorted(self._findings.values(), key=lambda f: (f.severity, f.first_frame))

    def check(self, data: bytes) -> None:
        self.frames += 1
        self._was_sound, self._sound = self._sound, set()
        try:
            message = self._kind.FromString(data)
        except DecodeError:
            self._report(ERROR, "malformed", "", f"the bytes are no {self._kind.__name__}")
            return
        self._check_stream(message)
        self._walk(message, "")

    def end_early(self, cause: str) -> None:
        """The next frame cannot be read, nor any after it."""
        frame = self.frames + 1
        self._findings[ERROR, "file", ""] = Finding(ERROR, "file", "", cause, frame, frame, 1)

    def _report(self, severity: str, rule: str, field: str, message: str) -> None:
        self._reports += 1
        finding = Finding(severity, rule, field, message, self.frames, self.frames)
        finding = self._findings.setdefault((severity, rule, field), finding)
        finding.count, finding.last_frame = finding.count + 1, self.frames

    def _check_stream(self, message: Any) -> None:
        if message.HasField("timestamp"):
            sender = next(
                (getattr(message, name).value for name in _SENDERS if hasattr(message, name)), 0
            )
            now, before = nanoseconds(message.timestamp), self._times.get(sender)
            self._times[sender] = now
            if before is not None and now < before:
                went = f"time goes back from {before / 1e9:.9g} s to {now / 1e9:.9g} s"
                self._report(ERROR, "time", "timestamp", went)
            elif now == before and not hasattr(message, "traffic_participant_id"):
                self._report(WARNING, "time", "timestamp", f"time stands at {now / 1e9:.9g} s")
        if self.frames == 1 and not message.HasField("version"):
            self._report(ERROR, "required", "version", "is missing")

    def _walk(self, message: Any, path: str) -> None:
        required, classified, special, fields = _plan(message.DESCRIPTOR)
        for name in required:
            if not message.HasField(name):
                self._report(ERROR, "required", path + name, "is missing")
        if classified and self._in_truth and not _is_known(message, classified):
            self._report(WARNING, "enum", path + classified, "is unset or UNKNOWN in ground truth")
        outside = self._in_truth
        if special:
            special(self, message, path)
        for field, value in message.ListFields():
            name, repeated, nested, low, high, bounds = fields[field]
            if name in _STATIC and self._in_truth:
                for item in value:
                    self._walk_static(item, f"{path}{name}.")
            elif nested:
                inner = f"{path}{name}."
                for item in value if repeated else (value,):
                    self._walk(item, inner)
            elif high is not None:
                for number in value if repeated else (value,):
                    if low <= number <= high:
                        continue
                    if math.isfinite(number):
                        self._report(ERROR, "range", path + name, f"{number:g} is {bounds}")
                    else:
                        self._report(ERROR, "nan", path + name, f"is {number}")
        self._in_truth = outside

    def _walk_static(self, item: Any, path: str) -> None:
        """Many simulators repeat their lanes in each frame. What was sound in the last still is."""
        key, reports = (path, item.SerializeToString()), self._reports
        if key not in self._was_sound:
            self._walk(item, path)
        if reports == self._reports:
            self._sound.add(key)

    def _check_version(self, version: Any, path: str) -> None:
        text, field = version_text(version), path.rstrip(".")
        if not self.version:
            self.version = text
            if version.version_major != OSI_VERSION.version_major:
                self._report(ERROR, "version", field, f"{text} is not OSI 3")
            elif version.version_minor > OSI_VERSION.version_minor:
                newer = f"{text} is newer than {version_text(OSI_VERSION)}, whose rules are used"
                self._report(WARNING, "version", field, newer)
        elif text != self.version:
            # A model may pass on a view that it got from an older simulator.
            severity = ERROR if field == "version" else WARNING
            self._report(severity, "version", field, f"{text} differs from {self.version}")

    def _check_view(self, view: Any, path: str) -> None:
        named, inner = view.host_vehicle_id.value, view.global_ground_truth
        if not view.HasField("host_vehicle_id"):
            if self._host is None and not inner.HasField("host_vehicle_id"):
                self._report(ERROR, "required", f"{path}host_vehicle_id", "is missing")
            return
        self._host = named
        if inner.HasField("host_vehicle_id") and inner.host_vehicle_id.value != named:
            differs = f"{named} differs from the ground truth's {inner.host_vehicle_id.value}"
            self._report(ERROR, "reference", f"{path}host_vehicle_id", differs)

    def _check_truth(self, truth: Any, path: str) -> None:
        self._in_truth, field = True, f"{path}host_vehicle_id"
        if truth.HasField("host_vehicle_id"):
            self._host = truth.host_vehicle_id.value
        if self._host is None:
            if not path:
                self._report(ERROR, "required", field, "is missing")
        elif all(item.id.value != self._host for item in truth.moving_object):
            self._report(ERROR, "reference", field, f"no moving object has the id {self._host}")
        owners: dict[int, str] = {}
        for name in _LISTS:
            ids = [item.id.value for item in getattr(truth, name) if item.HasField("id")]
            field = f"{path}{name}.id"
            self._check_unique(ids, field)
            for number in dict.fromkeys(ids):
                if (owner := owners.setdefault(number, name)) != name:
                    self._report(WARNING, "duplicate", field, f"a {owner} has the id {number} too")
            if INVALID_ID in ids:
                self._report(ERROR, "range", field, "is the invalid id")

    def _check_unique(self, ids: list[int], field: str) -> None:
        for number, count in Counter(ids).items():
            if count > 1:
                self._report(ERROR, "duplicate", field, f"{count} of them have the id {number}")

    def _check_sensor_data(self, data: Any, path: str) -> None:
        if nanoseconds(data.last_measurement_time) > nanoseconds(data.timestamp):
            self._report(ERROR, "time", f"{path}last_measurement_time", "is after the timestamp")
        for name in _LISTS:
            items = getattr(data, name)
            ids = [i.header.tracking_id.value for i in items if i.header.HasField("tracking_id")]
            self._check_unique(ids, f"{path}{name}.header.tracking_id")
            for item in items:
                candidates = (item.main_sign if name == "traffic_sign" else item).candidate
                total = sum(candidate.probability for candidate in candidates)
                if candidates and abs(total - 1) > PROBABILITY_TOLERANCE:
                    field = f"{path}{name}.candidate.probability"
                    self._report(ERROR, "range", field, f"the probabilities add up to {total:g}")

    def _check_object(self, thing: Any, path: str) -> None:
        if thing.HasField("base") and not thing.base.HasField("position"):
            self._report(ERROR, "required", f"{path}base.position", "is missing")
        if not isinstance(thing, MovingObject):
            return
        for name in "dimension", "orientation":
            if thing.HasField("base") and not thing.base.HasField(name):
                self._report(WARNING, "required", f"{path}base.{name}", "is missing")
        for name in "vehicle_attributes", "vehicle_classification":
            if thing.type == thing.TYPE_VEHICLE and not thing.HasField(name):
                self._report(WARNING, "required", path + name, "is missing for a vehicle")
        if (axle := thing.vehicle_attributes.bbcenter_to_rear.x) > 0:
            field = f"{path}vehicle_attributes.bbcenter_to_rear.x"
            self._report(WARNING, "range", field, f"{axle:g} {AXLE_AHEAD}")


def _is_known(message: Any, name: str) -> bool:
    return bool(message.HasField(name) and getattr(message, name) != 0)


AXLE_AHEAD = "puts the rear axle ahead of the centre; esmini before 2.27.3 had this sign wrong"
_SENDERS = "sensor_id", "traffic_participant_id"
_SPECIAL: dict[str, Callable[[Validator, Any, str], None]] = {
    "InterfaceVersion": Validator._check_version,
    "SensorView": Validator._check_view,
    "GroundTruth": Validator._check_truth,
    "SensorData": Validator._check_sensor_data,
    **dict.fromkeys(rules.PLACED, Validator._check_object),
}


@cache
def _plan(descriptor: Any) -> tuple[Any, ...]:
    """The rules for one type of message."""
    fields = {}
    for field in descriptor.fields:
        bounds = rules.range_of(descriptor.name, field.name)
        real = field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT)
        low, high = bounds or (-math.inf, math.inf)
        finite = max(low, -sys.float_info.max), min(high, sys.float_info.max)
        limits = finite if bounds or real else (None, None)
        fields[field] = field.name, field.is_repeated, bool(field.message_type), *limits, bounds
    return (
        rules.REQUIRED.get(descriptor.name, ()),
        rules.CLASSIFIED.get(descriptor.full_name.removeprefix("osi3.")),
        _SPECIAL.get(descriptor.name),
        fields,
    )
