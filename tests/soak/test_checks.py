"""Each of the soak's checks can fail."""

from collections import Counter

import pytest
import typer

import sensorloop
from benchmarks.soak import gauges
from benchmarks.soak.__main__ import seconds_of
from benchmarks.soak.clients import VISITORS
from benchmarks.soak.ledger import Ledger, audit, unaccounted
from benchmarks.soak.vehicle import Load
from benchmarks.soak.visits import FATES, plan
from tests.processes import take

LOAD = Load(cameras=1, width=160, height=120, lidar_points=100, can_hz=10)
CAMERA = LOAD.sensors["cam0"]


def send(sender, number, content=None):
    payload = CAMERA.payload(number if content is None else content)
    sender.send(payload, CAMERA.time_ns(number), sequence=number)


@pytest.fixture
def delivered(bus):
    """Gives two samples, the second as told."""

    def deliver(number, skipped=0, content=None):
        with sensorloop.connect(bus.address) as loop:
            samples, camera = loop.subscribe("cam0"), loop.publisher(CAMERA.channel)
            send(camera, 0)
            if skipped:
                camera.skip(skipped)
            send(camera, number, content)
            return take(samples, 2)

    return deliver


def note(samples, lossless):
    ledger = Ledger(LOAD, lossless)
    for sample in samples:
        ledger.note(sample)
    return ledger.last["cam0"]


def test_a_counted_loss_fails_only_a_subscriber_that_is_to_miss_nothing(delivered):
    assert note(delivered(1), lossless=True) == 1
    assert note(delivered(3, skipped=2), lossless=False) == 3
    with pytest.raises(AssertionError, match="cam0: 2 missed before 3"):
        note(delivered(3, skipped=2), lossless=True)


@pytest.mark.parametrize(("number", "skipped"), [(3, 0), (3, 1), (1, 1), (0, 0)])
def test_a_loss_or_a_repeat_that_its_gap_does_not_count_fails(delivered, number, skipped):
    with pytest.raises(AssertionError, match=f"{number} follows 0, with a gap of {skipped}"):
        note(delivered(number, skipped), lossless=False)


def test_the_bytes_of_another_frame_fail(delivered):
    with pytest.raises(AssertionError, match="sample 1 is not what was sent"):
        note(delivered(1, content=2), lossless=False)


def test_a_loss_at_the_very_end_has_to_be_counted_too():
    sent = {"a": 10, "b": 10, "c": 10}
    assert unaccounted(sent, Counter(a=10, b=7, c=7), Counter(b=3, c=2)) == {"c": 1}


def recorded(path, numbers, **options):
    with sensorloop.Writer(path, **options) as out:
        camera = out.channel(CAMERA.channel)
        for number in numbers:
            send(camera, number)
    return path


def test_a_recording_has_to_be_whole_sealed_and_sound(tmp_path):
    path = recorded(tmp_path / "good.rec", range(4, 9))
    ledger = audit(path, LOAD)
    assert (ledger.first, ledger.last) == ({"cam0": 4}, {"cam0": 8})
    with pytest.raises(AssertionError, match="2 follows 0"):
        audit(recorded(tmp_path / "lossy.rec", [0, 2]), LOAD)
    with pytest.raises(AssertionError, match="no seal"):
        audit(recorded(tmp_path / "unsealed.rec", [0], seal=False), LOAD)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(AssertionError, match="bytes"):
        audit(path, LOAD)


def grows(what, values):
    history = gauges.History()
    for value in values:
        history.add({("bus", what): value})
    (trend,) = history.trends()
    return trend.grows


@pytest.mark.parametrize("what", gauges.ALLOWANCES)
def test_a_slow_leak_is_growth_and_warming_up_or_a_busy_moment_is_not(what):
    step = gauges.ALLOWANCES[what]
    assert grows(what, [20 + n * step / 100 for n in range(1000)])
    assert not grows(what, [0] * 20 + [20 + 100 * step * (n % 7 == 0) for n in range(80)])


def test_every_visitor_meets_every_fate_in_four_rounds_and_the_seed_decides_when():
    visits = [visit for number in range(5, 9) for visit in plan(3, number)]
    assert len({(visit.role, visit.fate) for visit in visits}) == len(VISITORS) * len(FATES)
    assert plan(3, 5) == plan(3, 5) != plan(4, 5)


def test_the_length_is_up_to_72_hours():
    given = "90", "90s", "30m", "1.5 H", "72h"
    assert list(map(seconds_of, given)) == [90, 90, 1800, 5400, 259200]
    for wrong in "73h", "0", "-1m", "1d", "":
        with pytest.raises(typer.BadParameter):
            seconds_of(wrong)
