import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensorloop.batch import SIZE, Batch, new_rows
from sensorloop.bus.lateness import Lateness
from sensorloop.v1.replay_pb2 import ReplayReport
from sensorloop_replay import read_ahead
from sensorloop_replay.clock import ReplayClock
from sensorloop_replay.cues import ELAPSED, Cues
from sensorloop_replay.lineup import Lineup
from sensorloop_replay.report import judge
from sensorloop_replay.score import Page
from tests.processes import eventually
from tests.replay.playing import MS

LEAD = 40 * MS


class Host:
    now_ns = 10**12

    def __call__(self):
        return self.now_ns


def running(rate):
    clock = ReplayClock(rate, LEAD, host := Host())
    clock.resume()
    return clock, host


def due(clock, elapsed_ns):
    return clock.commit(np.array([elapsed_ns])).item()


def test_due_times_do_not_drift_over_a_day_and_never_tie():
    clock, host = running(3)
    elapsed = np.repeat(np.arange(30_000) * 2_880_000_001, 2)
    due_ns = np.concatenate([clock.commit(part) for part in np.array_split(elapsed, 777)])
    assert (np.diff(due_ns) > 0).all()
    assert np.abs(due_ns - host.now_ns - LEAD - elapsed / 3).max() <= 2


def test_a_new_rate_begins_after_what_was_sent_ahead():
    clock, _ = running(1)
    last = due(clock, 20 * MS)
    clock.set_rate(10)
    assert due(clock, 120 * MS) == last + 10 * MS
    assert clock.scaled(np.array([120 * MS])) == 30 * MS


def test_a_lower_rate_does_not_make_a_sample_late_that_was_about_to_be_sent():
    clock, host = running(10)
    host.now_ns += clock.wait_ns(500 * MS) + 3 * MS
    clock.set_rate(0.1)
    assert (clock.wait_ns(500 * MS), clock.slowed_ns) == (0, 0)


def test_a_slow_disk_makes_nothing_late_after_a_seek():
    clock, host = running(1)

    def pages(lap, start_ns, elapsed_ns, places):
        host.now_ns += 500 * MS
        rows = new_rows(1)
        rows[0, ELAPSED] = elapsed_ns
        yield Page(0, Cues.of([Batch(None, rows, memoryview(b""))]))

    timeline = SimpleNamespace(start_ns=0, from_beginning=True, shifts={})
    lineup = Lineup(timeline, SimpleNamespace(reset=bool), clock, "recorded")
    lineup.begin(SimpleNamespace(pages=pages))
    lineup.seek(7)
    next_ns = lineup.next_ns()
    assert (clock.wait_ns(next_ns), clock.slowed_ns) == (0, 0)


def test_a_pause_in_a_silence_keeps_what_is_left_of_it():
    clock, host = running(1)
    due(clock, 0)
    host.now_ns += 300 * MS
    clock.pause()
    host.now_ns += 10**11
    clock.resume()
    assert due(clock, 1000 * MS) == host.now_ns + LEAD + 700 * MS


def test_a_replay_that_is_far_behind_slips_as_a_whole():
    clock, host = running(2)
    host.now_ns += LEAD + 90 * MS
    assert (clock.wait_ns(0), clock.slowed_ns) == (-90 * MS - LEAD, 0)
    host.now_ns += 410 * MS
    clock.wait_ns(0)
    assert clock.slowed_ns == 500 * MS
    assert due(clock, 100 * MS) == host.now_ns + 50 * MS


@given(st.lists(st.tuples(st.sampled_from([0.1, 1, 10, math.inf, "pause"]), st.integers(0, 10**8))))
def test_no_change_sends_due_times_or_scaled_times_backwards(changes):
    (clock, host), elapsed_ns, seen = running(1), 0, []
    for change, step_ns in changes:
        clock.pause() if change == "pause" else (clock.resume(), clock.set_rate(change))
        elapsed_ns = max(elapsed_ns + step_ns, clock.settle())
        seen.append((clock.scaled(np.array([elapsed_ns])).item(), due(clock, elapsed_ns)))
        host.now_ns += step_ns // 3
    assert all(np.diff([scaled for scaled, _ in seen]) >= 0)
    assert all(np.diff([due_ns for _, due_ns in seen]) > 0)


@given(st.lists(st.integers(0, 10**12), min_size=1), st.sampled_from([50, 99, 100]))
def test_a_percentile_is_never_too_low_and_at_most_a_sixteenth_too_high(values, percent):
    merged = Lateness(values[::2])
    merged.merge(Lateness(values[1::2]).to_proto())
    exact = np.percentile(values, percent, method="inverted_cdf")
    assert exact <= merged.percentile_ns(percent) <= exact * 17 / 16


@pytest.mark.parametrize(
    ("sent_us", "received_us", "verdict"),
    [(0, 96, "pass"), (0, 160, "fail"), (160, 0, "fail")],
)
def test_the_verdict_takes_the_worse_of_sender_and_subscriber(sent_us, received_us, verdict):
    report = ReplayReport(tolerance_us=150)
    sent = {"a": Lateness([0] * 100), "b": Lateness([sent_us * 1000] * 100)}
    received = {"a": Lateness([16_000] * 99 + [10**9]), "b": Lateness([received_us * 1000] * 100)}
    judge(report, {"a": 100, "b": 100, "silent": 0}, sent, received)
    a, b, silent = report.channels
    assert (report.verdict, a.max_us, b.p99_us) == (verdict, 1e6, max(sent_us, received_us))
    assert report.phase_error_us == pytest.approx(b.p50_us - 16, abs=1)
    assert not silent.HasField("p50_us")


@pytest.mark.parametrize(
    ("size", "step_ns", "pages"), [(64 << 20, MS, 4), (1, 10**9, 6), (1, 1, read_ahead.MAX_PAGES)]
)
def test_reading_ahead_is_bounded_by_bytes_by_time_and_by_pages(size, step_ns, pages):
    read = []

    def endless():
        while True:
            rows = new_rows(1)
            rows[0, [SIZE, ELAPSED]] = size, len(read) * step_ns
            read.append(rows)
            yield Page(0, Cues.of([Batch(None, rows, memoryview(b""))]))

    reader = read_ahead.ReadAhead(endless())
    for taken in range(20):
        eventually(lambda: len(read) >= taken + pages // 2)  # noqa: B023
        assert len(read) <= taken + pages
        assert reader.next().cues.rows[0, ELAPSED] == taken * step_ns
    reader.close()
