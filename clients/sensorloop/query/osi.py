"""What OSI messages imply and do not say: the host, and the objects as they lie around it."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import numpy as np
from osi3.osi_detectedobject_pb2 import DetectedMovingObject, DetectedStationaryObject
from osi3.osi_object_pb2 import MovingObject
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.batch import Ints
from sensorloop.columns import Table
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_messages import MessageType
from sensorloop.formats.osi_tables import DETECTED, THING
from sensorloop.formats.osi_world import World, WorldStream, detected
from sensorloop.geometry import Floats
from sensorloop.query.fields import Array, Field, Lists, Members, Taken
from sensorloop.query.levels import starts_of

_TYPES = dict(MovingObject.Type.items())
_SIDES = "length", "width", "height"
Computed = dict[str, Callable[[], Any]]


def with_objects(
    message: Field, kind: MessageType, payloads: Callable[[], list[bytes]], stream: WorldStream
) -> Field:
    """`message` with `objects` and `stationary`, and for ground truth with `host`."""
    name = message.name

    def detections(member: str, field: str, each: Any) -> Field:
        counts, things = _stacked([detected(data, field) for data in payloads()], DETECTED)
        own = _around(things, np.zeros(len(things), THING))
        own["id"] = lambda: things["tracking_id"].astype(np.uint64)
        rest = _Later(each, lambda: message.member(field).items[1])
        return Lists(counts, Members(f"{name}.{member}", len(things), own, rest))

    if kind is SensorData:
        members: Computed = {
            "objects": lambda: detections("objects", "moving_object", DetectedMovingObject),
            "stationary": lambda: detections(
                "stationary", "stationary_object", DetectedStationaryObject
            ),
        }
        return Members(name, message.size, members, message)

    @cache
    def worlds() -> list[World]:
        try:
            return [stream.read(data, kind) for data in payloads()]
        except InvalidError as error:
            # Less the advice, which is for sensor models.
            raise InvalidError(f"{name}: {str(error).partition(';')[0]}") from None

    @cache
    def moving() -> tuple[Ints, Table, Ints]:
        counts, things = _stacked([world.moving for world in worlds()], THING)
        return counts, things, starts_of(counts) + np.array([w.host for w in worlds()], np.int64)

    def sent(rows: Ints) -> Field:
        truth = message.member("global_ground_truth") if kind is SensorView else message
        return Taken(truth.member("moving_object").items[1], rows)

    def host() -> Field:
        _, things, rows = moving()
        hosts = things.take(rows)
        own = _copied(hosts, "x", "y", "z", "yaw", "yaw_rate", "vx", "vy") | _facts(hosts)
        return Members(f"{name}.host", len(rows), own, _Later(MovingObject, lambda: sent(rows)))

    def objects() -> Field:
        counts, things, hosts = moving()
        rows = np.delete(np.arange(len(things)), hosts)
        others = things.take(rows)
        own = _around(others, things.take(hosts.repeat(counts - 1))) | _facts(others)
        items = Members(f"{name}.objects", len(rows), own, _Later(MovingObject, lambda: sent(rows)))
        return Lists(counts - 1, items)

    def stationary() -> Field:
        _, things, hosts = moving()
        counts, still = _stacked([w.static["stationary_object"].items for w in worlds()], THING)
        own = _around(still, things.take(hosts.repeat(counts)))
        own["id"] = lambda: still["id"].astype(np.uint64)
        return Lists(counts, Members(f"{name}.stationary", len(still), own))

    members = {"host": host, "objects": objects, "stationary": stationary}
    return Members(name, message.size, members, message)


class _Later(Field):
    """The objects' own fields, for which the whole message has to be parsed."""

    def __init__(self, kind: Any, load: Callable[[], Field]) -> None:
        super().__init__("", 0)
        self._descriptor, self._load = kind.DESCRIPTOR, cache(load)

    def names(self) -> Collection[str]:
        return list(self._descriptor.fields_by_name)

    def _member(self, name: str) -> Field:
        return self._load().member(name)


def _stacked(tables: Sequence[Table], row_type: np.dtype[np.void]) -> tuple[Ints, Table]:
    counts = np.fromiter(map(len, tables), np.int64, len(tables))
    # np.concatenate would compare the tables' types member by member.
    return counts, np.frombuffer(
        b"".join([table.view(np.uint8).data for table in tables]), row_type
    )


def _copied(things: Table, *names: str) -> Computed:
    return {name: (lambda name=name: things[name]) for name in names}  # type: ignore[misc]


def _facts(things: Table) -> Computed:
    return _copied(things, *_SIDES) | {
        "id": lambda: things["id"].astype(np.uint64),
        "type": lambda: Array("type", things["type"], enum=_TYPES),
        "speed": lambda: np.sqrt(things["vx"] ** 2 + things["vy"] ** 2 + things["vz"] ** 2),
    }


def _around(things: Table, hosts: Table) -> Computed:
    """From the centre of each one's host, with x along its heading."""

    @cache
    def heading() -> tuple[Floats, Floats]:
        return np.cos(hosts["yaw"]), np.sin(hosts["yaw"])

    def apart(name: str) -> Floats:
        return np.asarray(things[name] - hosts[name])

    @cache
    def turned(x: str, y: str) -> tuple[Floats, Floats]:
        return _into(apart(x), apart(y), *heading())

    def gap() -> Floats:
        level = gap_between(*turned("x", "y"), apart("yaw"), hosts, things)
        above = np.abs(apart("z")) - (things["height"] + hosts["height"]) / 2
        # A box without a height is taken to be as high as it takes.
        return np.hypot(level, np.where(things["height"] > 0, np.maximum(above, 0), 0))

    return _copied(things, *_SIDES) | {
        "distance": lambda: np.sqrt(apart("x") ** 2 + apart("y") ** 2 + apart("z") ** 2),
        "gap": gap,
        "x": lambda: turned("x", "y")[0],
        "y": lambda: turned("x", "y")[1],
        "z": lambda: apart("z"),
        "yaw": lambda: (apart("yaw") + np.pi) % (2 * np.pi) - np.pi,
        "vx": lambda: turned("vx", "vy")[0],
        "vy": lambda: turned("vx", "vy")[1],
    }


def _into(x: Floats, y: Floats, cos: Floats, sin: Floats) -> tuple[Floats, Floats]:
    """The vector in a frame that is turned by that angle."""
    return cos * x + sin * y, cos * y - sin * x


def gap_between(x: Floats, y: Floats, yaw: Floats, first: Table, second: Table) -> Floats:
    """Between two rectangles, of which the second is at that pose in the first. 0 if they touch."""
    cos, sin = np.cos(yaw), np.sin(yaw)
    one, apart = _corners_from(first, second, x, y, cos, sin)
    other, apart_too = _corners_from(second, first, *_into(-x, -y, cos, sin), cos, -sin)
    # Rectangles can cross with no corner inside each other. They then have no side between them.
    return np.where(apart | apart_too, np.minimum(one, other), 0 * (x + y + yaw))


def _corners_from(
    box: Table, other: Table, x: Floats, y: Floats, cos: Floats, sin: Floats
) -> tuple[Floats, Any]:
    """How near the other's corners come to the box, and whether all lie beyond one of its sides."""
    length, width = box["length"] / 2, box["width"] / 2
    ahead = other["length"] / 2 * np.array([cos, sin])
    left = other["width"] / 2 * np.array([-sin, cos])
    least = np.full(len(x), np.inf)
    for dx, dy in ahead + left, ahead - left, left - ahead, -ahead - left:
        beyond_x = np.maximum(np.abs(x + dx) - length, 0)
        beyond_y = np.maximum(np.abs(y + dy) - width, 0)
        least = np.minimum(least, beyond_x**2 + beyond_y**2)
    reach_x, reach_y = np.abs(ahead) + np.abs(left)
    return np.sqrt(least), (np.abs(x) > length + reach_x) | (np.abs(y) > width + reach_y)
