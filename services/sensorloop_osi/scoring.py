"""Scoring one sensor's detections against the ground truth."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sensorloop.columns import Table, table_type
from sensorloop.formats.osi_world import columns, detected
from sensorloop.geometry import Floats
from sensorloop_osi import detections
from sensorloop_osi.pairing import Pair
from sensorloop_osi.sighting import MOVING

RANGES = (25.0, 50.0, 100.0, 200.0)
GATE, GATE_SHARE = 2.0, 0.1
"""Without an id, a detection matches within so many m, and this share of the distance more."""

_TALLY = table_type(
    "visible found hidden hidden_found false_positives id_switches with_velocity",
    "position_squares velocity_squares",
)
_BLANK = detections.blank(0)
# How many distances are worked out at once.
_BLOCK = 1 << 18


class Score:
    """Counts by the distance of each object's centre. `ranges` are the borders between the bins.

    An object counts as visible if more than `min_share` of it shows, and as hidden if it is within
    the range and the field of view but does not. A hidden object is never a miss.
    """

    def __init__(
        self, field: str = MOVING, ranges: Sequence[float] = RANGES, min_share: float = 0.0
    ) -> None:
        self._field, self._ranges, self._min_share = field, np.array(ranges), min_share
        self._tally = np.zeros(len(ranges) + 1, _TALLY)
        self._tracks: dict[int, int] = {}
        self.measurements = 0

    def add(self, pair: Pair) -> None:
        self.measurements += 1
        sighting = pair.sighting
        things, sights = sighting.of(self._field)
        in_view = sighting.unhindered().of(self._field)[1]["share"]
        everything = np.ones_like(sights)
        truth = sighting.locate(things, everything, _BLANK)
        places = columns(truth, "x y z")
        bins = self._bins(places)
        visible = sights["share"] > self._min_share
        hidden = ~visible & (in_view > 0)

        reported = detected(pair.data, self._field)
        host = sighting.scene.world.host if self._field == MOVING else None
        seen_at = columns(reported, "x y z")
        ours, theirs = _match(truth["id"], places, host, reported, seen_at)
        self._count("visible", bins[visible])
        self._count("hidden", bins[hidden])
        self._count("found", bins[ours[visible[ours]]])
        self._count("hidden_found", bins[ours[~visible[ours]]])
        self._count("false_positives", np.delete(self._bins(seen_at), theirs))
        self._count("position_squares", bins[ours], _squares(seen_at[theirs] - places[ours]))
        errors = _squares(columns(reported[theirs], "vx vy vz") - columns(truth[ours], "vx vy vz"))
        both = (reported["velocity"][theirs] != 0) & np.isfinite(errors)
        self._count("with_velocity", bins[ours[both]])
        self._count("velocity_squares", bins[ours[both]], errors[both])

        tracked = reported["tracked"][theirs] != 0
        ids, tracks = truth["id"][ours[tracked]].tolist(), reported["tracking_id"][theirs[tracked]]
        now = dict(zip(ids, tracks.tolist(), strict=True))
        switched = [self._tracks.get(number, now[number]) != now[number] for number in ids]
        self._count("id_switches", bins[ours[tracked]][np.array(switched, bool)])
        # An object that could not be seen for a while may come back under a new id.
        watched = set(truth["id"][visible].tolist())
        self._tracks = {k: v for k, v in self._tracks.items() if k in watched} | now

    def report(self) -> dict[str, Any]:
        """A figure that has nothing to go on is None."""
        borders = [0.0, *self._ranges.tolist(), None]
        total = {name: self._tally[name].sum() for name in _TALLY.names or ()}
        by_range = [
            {"from": low, "to": high} | _figures(tally)
            for low, high, tally in zip(borders, borders[1:], self._tally, strict=False)
        ]
        return {"measurements": self.measurements, **_figures(total), "by_range": by_range}

    def _bins(self, places: Floats) -> Any:
        return np.searchsorted(self._ranges, np.sqrt(_squares(places)), "right")

    def _count(self, name: str, bins: Any, amounts: Floats | None = None) -> None:
        self._tally[name] += np.bincount(bins, amounts, len(self._tally))


def _squares(vectors: Floats) -> Floats:
    return np.asarray(np.einsum("...i,...i", vectors, vectors))


def _match(ids: Any, places: Floats, host: int | None, reported: Table, seen_at: Floats) -> Any:
    """The rows of the objects and of the detections that belong together, one to one.

    Ids go first, and then the nearest pairs on the ground plane.
    """
    rows = {number: row for row, number in enumerate(ids.tolist()) if row != host}
    sound = np.isfinite(seen_at).all(axis=1)
    labelled = (reported["labelled"] != 0) & (reported["id"] != -1)
    pairs: dict[int, int] = {}
    for detection in np.flatnonzero(labelled & sound).tolist():
        if (row := rows.get(reported["id"].item(detection))) is not None:
            pairs.setdefault(row, detection)
    loose = np.flatnonzero(~labelled & sound)
    candidates: list[tuple[float, int, int]] = []
    gates = (GATE + GATE_SHARE * np.sqrt(_squares(places))) ** 2
    step = _BLOCK // (len(places) + 1) + 1
    for start in range(0, len(loose), step):
        some = loose[start : start + step]
        squares = _squares(seen_at[some, None, :2] - places[:, :2])
        near, objects = np.nonzero(squares <= gates)
        candidates += zip(
            squares[near, objects], objects.tolist(), some[near].tolist(), strict=True
        )
    taken = set()
    for _, row, detection in sorted(candidates):
        if row != host and row not in pairs and detection not in taken:
            pairs[row] = detection
            taken.add(detection)
    return np.array(list(pairs.items()), np.intp).reshape(-1, 2).T


def _figures(tally: Any) -> dict[str, Any]:
    def ratio(part: float, whole: float) -> float | None:
        return float(part / whole) if whole else None

    def root_mean(squares: float, count: int) -> float | None:
        return math.sqrt(squares / count) if count else None

    matched = tally["found"] + tally["hidden_found"]
    return {
        "precision": ratio(matched, matched + tally["false_positives"]),
        "recall": ratio(tally["found"], tally["visible"]),
        "visible": int(tally["visible"]),
        "detected": int(tally["found"]),
        "missed": int(tally["visible"] - tally["found"]),
        "could_not_be_seen": int(tally["hidden"]),
        "detected_unseen": int(tally["hidden_found"]),
        "false_positives": int(tally["false_positives"]),
        "id_switches": int(tally["id_switches"]),
        "position_rmse": root_mean(tally["position_squares"], matched),
        "velocity_rmse": root_mean(tally["velocity_squares"], tally["with_velocity"]),
    }
