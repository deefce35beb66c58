"""What stands still in the world, as the boxes that the visibility kernel takes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from osi3.osi_environment_pb2 import EnvironmentalConditions
from osi3.osi_object_pb2 import StationaryObject
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.columns import Table, spans, table_type
from sensorloop.columns.writer import Writer
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_world import Section, columns
from sensorloop.geometry import rotation_of
from sensorloop_osi import frames

FIELDS = ("stationary_object", "traffic_sign", "traffic_light", "road_marking")

_Kind = StationaryObject.Classification
_SEE_THROUGH = _Kind.DENSITY_LARGE_MESH, _Kind.DENSITY_OPEN
_PARKING = _Kind.TYPE_OTHER, _Kind.MATERIAL_CONCRETE, _Kind.DENSITY_SOLID, _Kind.COLOR_GRAY
_PLATE = table_type("classification", "probability")
_PLATES = Writer(
    type(SensorData().traffic_sign.add()),
    "supplementary_sign",
    _PLATE,
    {f"candidate.{name}": name for name in ("probability", "classification")},
)


class Things(NamedTuple):
    """Things of one sort. `source` is what their spans refer to."""

    rows: Table
    boxes: Table
    source: bytes


def things_of(field: str, rows: Table, source: bytes) -> Things:
    boxes = np.empty(len(rows), frames.BOX)
    if (unsound := frames.enclose(rows, boxes)) >= 0:
        raise InvalidError(
            f"{field} {rows['id'].item(unsound) % 2**64} has a position, orientation or size "
            f"that is no number below {frames.MAX_COORDINATE:g}"
        )
    return Things(rows, boxes, source)


class Scenery:
    """The static content of a frame. It takes over from `before` what has not changed."""

    def __init__(
        self,
        static: Mapping[str, Section],
        weather: EnvironmentalConditions,
        before: "Scenery | None",
    ) -> None:
        self.static = static
        self._built: dict[str, tuple[Things, Table]] = {
            field: before._built[field]
            if before and before.static[field] is static[field]
            else _build(static[field])
            for field in FIELDS
        }
        self.things = {field: things for field, (things, _) in self._built.items()}
        self.solids = np.empty(sum(len(solids) for _, solids in self._built.values()), frames.BOX)
        self.count = filled = 0
        self.rows: dict[str, tuple[int, int]] = {}
        """Where each sort's things stand among the owners of `solids`."""
        for field, (things, solids) in self._built.items():
            self.solids[filled : filled + len(solids)] = solids
            self.solids["owner"][filled : filled + len(solids)] += self.count
            self.rows[field] = self.count, self.count + len(things.rows)
            self.count, filled = self.count + len(things.rows), filled + len(solids)
        self.conditions = EnvironmentalConditions()
        self.conditions.CopyFrom(static["environmental_conditions"].truth.environmental_conditions)
        self.conditions.MergeFrom(weather)


def _build(section: Section) -> tuple[Things, Table]:
    things = things_of(section.name, section.items, section.data)
    stationary = section.name == "stationary_object"
    solid = np.array([_is_solid(each) for each in section.truth.stationary_object], bool)
    things.boxes["opaque"] &= stationary and solid
    if stationary and len(section.parts):
        return things, _with_walls(things, section.parts, solid)
    if section.name == "traffic_sign" and len(section.parts):
        return _with_plates(things, section.parts), things.boxes
    return things, things.boxes


def _is_solid(thing: StationaryObject) -> bool:
    kind = thing.classification
    if not kind.density:
        return True
    # This is how esmini describes a parking space, which it makes 4 m high.
    marks = kind.type, kind.material, kind.density, kind.color
    return kind.density not in _SEE_THROUGH and not (marks == _PARKING and thing.source_reference)


def _with_walls(things: Things, points: Table, solid: Table) -> Table:
    """An outline takes the place of its box, as a wall for each edge.

    The box around a curved guard rail would fill the road. A rectangle is one box, with its top.
    """
    counts = np.bincount(points["parent"], minlength=len(things.rows))
    points = points[counts[points["parent"]] > 1]
    owners, corners = points["parent"], columns(points, "x y")
    if not (abs(corners) < frames.MAX_COORDINATE).all():
        raise InvalidError("a stationary_object has a base_polygon with a point that is no number")
    following = np.arange(1, len(points) + 1)
    last = following == np.searchsorted(owners, owners, "right")
    following[last] -= counts[owners[last]]
    edges = corners[following] - corners
    walls = things.boxes[owners]
    walls["centre"] += np.einsum("ni,nij->nj", corners + edges / 2, walls["axes"][:, :2])
    turns = np.arctan2(edges[:, 1], edges[:, 0])[:, None] * (0, 0, 1)
    walls["axes"] = rotation_of(-turns) @ walls["axes"]
    walls["half"][:, 0] = np.maximum(np.hypot(*edges.T) / 2, frames.MIN_HALF_SIZE)
    walls["half"][:, 1] = frames.MIN_HALF_SIZE
    walls["opaque"] = (solid & (things.rows["height"] != 0))[owners]
    square = abs(np.einsum("ni,ni->n", edges, edges[following])) < 1e-6 * (edges**2).sum(axis=1)
    rectangles = (counts == 4) & (np.bincount(owners, square, len(counts)) == 4)
    ends = np.flatnonzero(last & rectangles[owners])
    filled = walls[ends]
    filled["centre"] = (walls["centre"][ends] + walls["centre"][ends - 2]) / 2
    filled["half"][:, 1] = walls["half"][ends - 1, 0]
    walls["wall"] = True
    parts = things.boxes[counts <= 1], filled, walls[~rectangles[owners]]
    return np.concatenate(parts, dtype=frames.BOX)


def _with_plates(signs: Things, plates: Table) -> Things:
    """Signs whose column `outline` spans their supplementary signs, as SensorData has those."""
    table = np.ones(len(plates), _PLATE)
    table["classification"] = plates["classification"]
    written, offsets = _PLATES.write_with_offsets(table, signs.source)
    firsts = np.searchsorted(plates["parent"], np.arange(len(signs.rows) + 1))
    rows = signs.rows.copy()
    rows["outline"] = spans(offsets[firsts] + len(signs.source))
    return Things(rows, signs.boxes, signs.source + written.tobytes())
