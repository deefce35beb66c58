"""`osi evaluate`."""

import math
import re
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from sensorloop.errors import InvalidError, LimitError
from sensorloop_cli.osi.setup import Setup
from sensorloop_cli.output import print_json, print_table, printable, progress
from sensorloop_osi.pairing import pairings
from sensorloop_osi.scoring import Score
from sensorloop_osi.sighting import Viewpoint

MAX_SENSORS = 256

_COLUMNS = {
    "precision": "precision",
    "recall": "recall",
    "visible": "visible",
    "missed": "missed",
    "could_not_be_seen": "could not be seen",
    "false_positives": "false",
    "id_switches": "id switches",
    "position_rmse": "position m",
    "velocity_rmse": "velocity m/s",
}


def evaluate(
    setup: Setup, detections: Path, stationary: bool, ranges: str, min_share: float
) -> dict[str, Any]:
    field = "stationary_object" if stationary else "moving_object"
    scores: defaultdict[str, Score] = defaultdict(
        partial(Score, field, _borders(ranges), min_share)
    )
    viewpoints: dict[str, Viewpoint] = {}
    truth, rig, outside = setup.truth(), setup.rig(), 0
    with progress("measurements", None) as advance:
        for pairing in pairings(truth, detections, rig):
            for pair in pairing:
                scores[pair.sensor].add(pair)
                viewpoints[pair.sensor] = pair.sighting.viewpoint
                if len(scores) > MAX_SENSORS:
                    raise LimitError(f"{detections} has over {MAX_SENSORS} sensor ids")
                advance(1)
            outside += pairing.outside
    if not scores:
        raise InvalidError(f"no time in {detections} lies within those of {truth.path}")
    sensors = [_covering(name, viewpoints[name]) | score.report() for name, score in scores.items()]
    return {"sensors": sensors, "outside_the_truth": outside}


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    for sensor in report["sensors"]:
        title = "{name}: {measurements} measurements, within {range:g} m and {0:g}° by {1:g}°"
        print(printable(title.format(*sensor["fov_deg"], **sensor)))
        bins = [
            (_range_text(row), row) for row in sensor["by_range"] if any(_cells(row, "").values())
        ]
        rows = [[name, *_cells(row, "-").values()] for name, row in (*bins, ("all", sensor))]
        print_table(["m", *(f">{title}" for title in _COLUMNS.values())], rows)
    if outside := report["outside_the_truth"]:
        print(f"{outside} measurements lie outside the time of the ground truth, and do not count")


def _borders(text: str) -> list[float]:
    try:
        borders = [float(word) for word in re.split(r"[,;\s]+", text) if word]
    except ValueError:
        borders = []
    borders = borders[1:] if borders[:1] == [0] else borders
    if not borders or not all(a < b for a, b in pairwise([0, *borders, math.inf])):
        raise InvalidError(f"--ranges takes rising distances, such as 25,50,100, not {text!r}")
    return borders


def _covering(name: str, viewpoint: Viewpoint) -> dict[str, Any]:
    fov = [round(math.degrees(angle), 6) for angle in (viewpoint.horizontal, viewpoint.vertical)]
    return {"name": name, "range": round(viewpoint.range, 6), "fov_deg": fov}


def _range_text(row: dict[str, Any]) -> str:
    return f"{row['from']:g} to {row['to']:g}" if row["to"] else f"over {row['from']:g}"


def _cells(row: dict[str, Any], missing: str) -> dict[str, Any]:
    return {
        key: missing if value is None else f"{value:.3f}" if isinstance(value, float) else value
        for key in _COLUMNS
        for value in [row[key]]
    }
