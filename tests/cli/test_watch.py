import json
import math

import pytest

from sensorloop_cli.watch import Reading, quantile, rates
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
