import json
import math

import pytest

from sensorloop_cli.watch import Reading, page, quantile, rates
from tests.processes import COMMAND, started


def test_a_quantile_is_of_what_the_histogram_has_gained():
    then, now = {0.01: 500, 0.02: 500, math.inf: 500}, {0.01: 590, 0.02: 600, math.inf: 600}
    assert quantile(0.95, then, now) == pytest.approx(0.015)
    assert quantile(0.95, {}, {0.01: 0, math.inf: 5}) == 0.01
    assert quantile(0.95, now, now) is quantile(0.95, {}, {}) is None


def test_a_rate_begins_anew_with_its_publisher():
    counts = [(900, 0), (920, 10), (5, 20), (25, 30)]
    readings = [
        Reading(at, {}, {"new": (new, 10 * new, 0), "old": (old, old, 3)}, {})
        for at, (new, old) in enumerate(counts)
    ]
    assert [list(row.values()) for row in rates(readings)] == [
        ["new", 20, 200, 0, None],
        ["old", 10, 10, 3, None],
    ]


@pytest.mark.parametrize(("count", "width"), [(0, 80), (5, 80), (50, 80), (50, 30)])
def test_every_row_is_shown_on_a_terminal_that_is_too_small(count, width):
    figures = {"hz": 20, "bytes_per_s": 10**6, "p95_ms": None, "dropped": 7}
    channels = [{"name": f"[b]cam{n}", **figures} for n in range(count)]
    report = {"services": dict.fromkeys(["bus", "encoder", "replay"], True), "channels": channels}
    pages = [page(report, width, 24, turn).plain.splitlines() for turn in range(6)]
    assert all(len(lines) <= 24 and max(map(len, lines)) <= width for lines in pages)
    names = {line.split()[0] for lines in pages for line in lines if "cam" in line}
    assert names == {row["name"] for row in channels}


@pytest.mark.slow
def test_it_shows_the_rate_and_the_p95_of_a_running_job(cluster, up):
    cluster.jobs.create({"name": "e", "encode": {"channels": "cam"}})
    camera = cluster.publisher("cam", encoding="mono8", width=64, height=64)
    with started(COMMAND, "status", "--watch", "--json", "--address", up.address) as watch:
        for line in watch.stdout:
            report = json.loads(line)
            if len(rows := report["channels"]) == 2 and rows[1]["p95_ms"]:
                break
            camera.send_many([bytes(4096)] * 5, range(5))
    assert all(report["services"].values())
    assert rows[1]["name"] == "cam/encoded"
    assert rows[0]["hz"] > 0
    assert rows[0]["bytes_per_s"] == pytest.approx(4096 * rows[0]["hz"], rel=0.1)
