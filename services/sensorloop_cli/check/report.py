"""Outcomes as one HTML page that needs no other file, and runs no script."""

import base64
import json
import platform
import time
from collections.abc import Sequence
from importlib import metadata, resources

import jinja2

import sensorloop
from sensorloop.rec.format import VERSION
from sensorloop_cli.check import plots
from sensorloop_cli.check.results import Outcome, Run
from sensorloop_cli.output import printable

# So many runs of a case are shown in full, the failed ones first.
MOST_DETAILED = 50
LIBRARIES = "numpy", "numba", "protobuf", "grpcio", "osi-python", "av", "opencv-python-headless"


def versions() -> dict[str, str]:
    ours = {"sensorloop": sensorloop.__version__, "ADAS-REC": str(VERSION)}
    system = {"Python": platform.python_version(), "machine": platform.machine()}
    found = (d for name in LIBRARIES for d in metadata.distributions(name=name))
    return ours | system | {each.name: each.version for each in found}


def html(outcomes: Sequence[Outcome]) -> bytes:
    pages = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters["base64"] = lambda data: base64.b64encode(data).decode()
    pages.filters["fields"] = lambda fields: printable(
        json.dumps(fields, default=str)[1:-1]
    ).replace('"', "")
    template = resources.files(__package__).joinpath("report.html.jinja").read_text()
    page = pages.from_string(template).render(
        outcomes=outcomes,
        detailed=_detailed,
        plots=plots,
        versions=versions(),
        date=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
    )
    return page.encode(errors="backslashreplace")


def _detailed(outcome: Outcome) -> list[Run]:
    edges = [run for each in outcome.boundaries for run in (each.fails, each.passes) if run]
    return (edges or sorted(outcome.runs, key=lambda run: run.passed))[:MOST_DETAILED]
