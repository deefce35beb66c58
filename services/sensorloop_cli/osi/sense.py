"""`osi sense`."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView

from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import InvalidError
from sensorloop.formats.osi_trace import Trace, is_mcap, write_trace
from sensorloop.formats.osi_world import World
from sensorloop_cli.osi.setup import Setup
from sensorloop_cli.output import note, print_json, print_table, progress
from sensorloop_osi.session import Measurement, Session
from sensorloop_osi.validation import AXLE_AHEAD

_ENDINGS = re.compile(r"(\.osi)?(\.xz|\.gz)?$", re.IGNORECASE)


def sense(setup: Setup, out: Path, views: Path | None, force: bool) -> dict[str, Any]:
    trace, session = setup.truth(), setup.session(views is not None)
    names = [sensor.name for sensor in session.sensors]
    data_paths, view_paths = _paths(out, names), _paths(views, names) if views else {}
    if views and views.resolve() == out.resolve():
        if not is_mcap(out):
            raise InvalidError("SensorData and SensorView can share an .mcap file, but no other")
        view_paths = data_paths
    paths = {*data_paths.values(), *view_paths.values()}
    for path in paths:
        refuse_to_overwrite(path, force)
        if path.resolve() == trace.path.resolve():
            raise InvalidError(f"{path} is the trace that is read")
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        folders = {path.parent for path in paths}
        drafts = {folder: stack.enter_context(drafted(folder, force)) for folder in folders}
        write = {p: stack.enter_context(write_trace(drafts[p.parent] / p.name)) for p in paths}
        for name, _, data, view, sighting, *_ in _measurements(trace, session, counts):
            if len(counts) == 1:
                _warn_of_the_axle(sighting.scene.world)
            counts[name] += 1
            write[data_paths[name]](f"{name}/SensorData", SensorData, data)
            if view:
                write[view_paths[name]](f"{name}/SensorView", SensorView, view)
    sensors = [
        {
            "name": s.name,
            "id": s.id,
            "measurements": counts[s.name],
            "file": str(data_paths[s.name]),
        }
        for s in session.sensors
    ]
    return {"frames": counts[""], "sensors": sensors}


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        rows = ([*sensor.values()] for sensor in report["sensors"])
        print_table(["sensor", ">id", ">measurements", "file"], rows)


def _paths(path: Path, sensors: list[str]) -> dict[str, Path]:
    if is_mcap(path) or len(sensors) == 1:
        return dict.fromkeys(sensors, path)
    stem = _ENDINGS.sub("", path.name, 1)
    return {name: path.parent / f"{stem}_{name}{path.name[len(stem) :]}" for name in sensors}


def _measurements(trace: Trace, session: Session, counts: Counter[str]) -> Iterator[Measurement]:
    """Counts the frames under the empty name, which no sensor has."""
    with progress("frames", None) as advance:
        for ready in trace.map(partial(session.sense, kind=trace.type)):
            counts[""] += 1
            advance(1)
            yield from ready
    yield from session.finish()


def _warn_of_the_axle(world: World) -> None:
    if (axle := world.moving["rear_x"][world.host]) > 0:
        note(f"warning: the host's bbcenter_to_rear.x of {axle:g} {AXLE_AHEAD}")
