"""What SUMO is to run: the user's files, or a generated circuit."""

import math
import random
import subprocess
from collections.abc import Sequence
from pathlib import Path

from sensorloop.bridges.simulators.sumo.library import NETCONVERT
from sensorloop.errors import Error, InvalidError, LimitError, NotFoundError

# The circuit: two straights and two bends to the left, in m and m/s.
STRAIGHT, RADIUS, LANES, LANE_WIDTH, SPEED_LIMIT = 800, 200, 3, 3.6, 33.3
BEND_POINTS = 60
HOST, LEAD = "100", "110"
HOST_AT, LEAD_AT, SPEED, SPACING = 100, 180, 25, 25
USUAL_VEHICLES = 40
LAPS = 2000

_EDGES = {"south": STRAIGHT, "east": math.pi * RADIUS, "north": STRAIGHT, "west": math.pi * RADIUS}
# SUMO's own defaults are for statistics: vehicles jump across lanes, and away from collisions.
SMOOTH = {
    "--step-method.ballistic": "true",
    "--lanechange.duration": "3",
    "--collision.action": "warn",
    "--time-to-teleport": "-1",
}
_OPTIONS = {
    ".sumocfg": "--configuration-file",
    ".net.xml": "--net-file",
    ".add.xml": "--additional-files",
}
_ROUTES = "--route-files"


def options_for(files: Sequence[Path]) -> dict[str, str]:
    """By their names. What is no configuration, network or additional file holds routes."""
    groups: dict[str, list[str]] = {}
    for path in files:
        if not path.is_file():
            raise NotFoundError(f"{path}: no such file")
        name = path.name.lower().removesuffix(".gz")
        option = next((o for ending, o in _OPTIONS.items() if name.endswith(ending)), _ROUTES)
        groups.setdefault(option, []).append(str(path))
    options = {option: ",".join(paths) for option, paths in groups.items()}
    if "--configuration-file" in options:
        return options
    if "--net-file" not in options or len(options) < 2:
        raise InvalidError("SUMO needs a .sumocfg, or a .net.xml and routes, or no files at all")
    return SMOOTH | options


def generate(folder: Path, vehicles: int, seed: int) -> list[Path]:
    """The host starts in the middle lane with a car ahead, and all others where chance has it."""
    routes, network = folder / "circuit.rou.xml", folder / "circuit.net.xml"
    routes.write_text(_routes(vehicles, random.Random(seed)))
    corners = [(0, 0), (STRAIGHT, 0), (STRAIGHT, 2 * RADIUS), (0, 2 * RADIUS)]
    nodes = [f'<node id="{n}" x="{x}" y="{y}" radius="0"/>' for n, (x, y) in enumerate(corners)]
    shapes = {"east": _bend(STRAIGHT, -math.pi / 2), "west": _bend(0, math.pi / 2)}
    edges = [
        f'<edge id="{name}" from="{n}" to="{(n + 1) % 4}" numLanes="{LANES}" width="{LANE_WIDTH}" '
        f'speed="{SPEED_LIMIT}" spreadType="center" {shapes.get(name, "")}/>'
        for n, name in enumerate(_EDGES)
    ]
    (folder / "nodes.xml").write_text(f"<nodes>{''.join(nodes)}</nodes>")
    (folder / "edges.xml").write_text(f"<edges>{''.join(edges)}</edges>")
    options = "-n nodes.xml -e edges.xml --precision 4 --offset.disable-normalization -X never"
    command = [str(NETCONVERT), *options.split(), "-o", network.name]
    made = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if made.returncode:
        raise Error(f"netconvert has failed: {made.stderr.strip()}")
    return [network, routes]


def _bend(x: float, start: float) -> str:
    angles = (start + math.pi * n / BEND_POINTS for n in range(BEND_POINTS + 1))
    points = (f"{x + RADIUS * math.cos(a):.4f},{RADIUS * (1 + math.sin(a)):.4f}" for a in angles)
    return f'shape="{" ".join(points)}"'


def _routes(vehicles: int, chance: random.Random) -> str:
    names = list(_EDGES)
    free = [
        (edge, lane, place)
        for edge, length in _EDGES.items()
        for lane in range(LANES)
        for place in range(SPACING, int(length) - SPACING, SPACING)
        if edge != "south" or lane != 1 or not HOST_AT - 2 * SPACING < place < LEAD_AT + 2 * SPACING
    ]
    if not 2 <= vehicles <= len(free) + 2:
        raise LimitError(f"the circuit takes 2 to {len(free) + 2} vehicles, not {vehicles}")
    starts = [(HOST, "south", 1, HOST_AT, "car"), (LEAD, "south", 1, LEAD_AT, "car")]
    for number, (edge, lane, place) in enumerate(chance.sample(free, vehicles - 2), int(LEAD) + 1):
        kind = chance.choice(["car", "car", "van", "van" if lane else "truck"])
        starts.append((str(number), edge, lane, place, kind))
    lines = [
        '<vType id="car" length="4.6" width="1.85" height="1.45"/>',
        '<vType id="van" vClass="delivery"/>',
        '<vType id="truck" vClass="truck" maxSpeed="25" speedDev="0"/>',
    ]
    lines += [
        f'<route id="{name}" edges="{" ".join(names[n:] + names[:n])}" repeat="{LAPS}"/>'
        for n, name in enumerate(names)
    ]
    lines += [
        f'<vehicle id="{name}" type="{kind}" route="{edge}" depart="0" departLane="{lane}" '
        f'departPos="{place}" departSpeed="{SPEED}" insertionChecks="none"/>'
        for name, edge, lane, place, kind in starts
    ]
    return "<routes>\n{}\n</routes>\n".format("\n".join(lines))
