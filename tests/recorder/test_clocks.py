"""PPS and PTP run against stand-ins here: files as sysfs has them, and a script for pmc."""

import time

import numpy as np
import pytest

from sensorloop import Channel
from sensorloop.batch import PUBLISH, TIME, Batch, new_rows
from sensorloop_recorder.channel_clocks import ChannelClocks
from sensorloop_recorder.host_clock import HostClockMonitor
from sensorloop_recorder.time_sources import Kernel, TimeSources
from sensorloop_runtime.config import ClockLimits

SECOND = 10**9
HOST_NS = 1_800_000_000 * SECOND


def health(times, published, pieces=37, **fields):
    clocks, rows = ChannelClocks(limit_ppm=10), new_rows(len(times))
    rows[:, TIME], rows[:, PUBLISH] = times, HOST_NS + np.asarray(published).astype(np.int64)
    for piece in np.array_split(rows, pieces):
        clocks.add([Batch(Channel("a", "raw", **fields), piece, memoryview(b""))])
        clocks.update()
    (found,) = clocks.health()
    return found


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ppm", [0, 4, -30, 500])
def test_offset_drift_and_jitter_are_found_through_the_noise_of_delays(ppm, seed):
    true = np.arange(9000) * 10**7
    delays = 2e6 + np.random.default_rng(seed).exponential(300_000, len(true))
    found = health(true + true * ppm // 10**6, true + delays)
    assert found.drift_ppm == pytest.approx(ppm, abs=0.5)
    assert found.offset_ns - HOST_NS == pytest.approx(
        2e6 - 89 * ppm * 1000, abs=20_000 + 1500 * abs(ppm)
    )
    assert found.jitter_ns == pytest.approx(300_000, rel=0.1)
    assert (found.drifting, found.gaps) == (abs(ppm) > 10, 0)


@pytest.mark.parametrize("at", [3, 10, 45])
def test_a_step_of_a_clock_and_a_stall_are_no_drift(at):
    true = np.arange(9000) * 10**7
    delays = np.random.default_rng(0).exponential(100_000, len(true))
    assert not health(true + 50_000_000 * (true > at * SECOND), true + delays, 200).drifting
    stalled = np.where((true > at * SECOND) & (true < (at + 2) * SECOND), (at + 2) * SECOND, true)
    assert not health(true, np.maximum.accumulate(stalled + delays), 200).drifting


def test_a_busy_host_does_not_make_a_true_clock_drift():
    true = np.arange(100) * 10**8
    for seed in range(60):
        random = np.random.default_rng(seed)
        delays = random.uniform(0, 5e6, 100) + random.exponential(3e6, 100)
        assert not health(true, true + delays, 10).drifting, seed


def test_a_derived_channel_is_not_flagged_when_its_job_falls_behind():
    true = np.arange(2000) * 10**7
    assert health(true, true * 1.01).drifting
    assert not health(true, true * 1.01, source="camera").drifting


def test_batching_is_no_jitter_and_a_fast_simulation_is_not_flagged():
    true = np.arange(20_000) * 10**6
    assert health(true, true // 10**8 * 10**8 + 10**8, 20).jitter_ns == 0
    fast = health(true * 3, true, clock="simulation")
    assert (fast.drift_ppm, fast.drifting) == (pytest.approx(2e6), False)
    assert not health(true[:3000] * 3, true[:3000]).HasField("drift_ppm")


def test_gaps_count_where_there_is_a_period():
    times = np.delete(np.arange(2000), [500, 900, 901, 902]) * 10**7
    for fields in {"rate_hz": 100}, {}:
        found = health(times, times, **fields)
        assert (found.gaps, found.longest_interval_ns) == (2, 4 * 10**7)
    bursts = np.cumsum(np.random.default_rng(0).exponential(1e6, 2000)).astype(np.int64)
    assert health(bursts, bursts).gaps == 0


def test_any_times_at_all_give_figures():
    extremes = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, (2, 500))
    assert health(extremes[0], extremes[1] // 4).channel == "a"


class Host(TimeSources):
    def __init__(self, root, monkeypatch):
        super().__init__(root)
        self.root, self.now, self.synchronized, self.phc_offset_ns = root, 0, True, 0
        (root / "bin").mkdir()
        monkeypatch.setenv("PATH", str(root / "bin"))
        # A Python call is a slow way to read a clock.
        self.monitor = HostClockMonitor(ClockLimits(offset_ns=5e6), self, lambda: self.now)

    def kernel(self):
        return Kernel(self.synchronized, 1000)

    def read_phc(self, _):
        return time.time_ns() + 37 * SECOND + self.phc_offset_ns

    def put(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def pulses(self, offsets):
        for offset in offsets:
            self.now += 1
            if offset is not None:
                second, ns = divmod(self.now * SECOND + offset, SECOND)
                self.put("sys/class/pps/pps0/assert", f"{second}.{ns:09}#{self.now}\n")
            state = self.monitor.poll()
        return state.sync_source, state.sources[0]

    def messages(self, master_offset=0, present="true", fresh=True):
        for path in "sys/class/ptp/ptp0/clock_name", "dev/ptp0":
            self.put(path, "")
        for _ in range(7):
            self.now += 1
            lines = [
                "sending: GET TIME_STATUS_NP",
                "\t001122.fffe.334455-0 seq 0 RESPONSE MANAGEMENT TIME_STATUS_NP",
                f"\t\tmaster_offset              {master_offset}",
                f"\t\tingress_time               {self.now * fresh * SECOND}",
                f"\t\tgmPresent                  {present}",
            ]
            if present:
                self.put("bin/pmc", "#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
                (self.root / "bin/pmc").chmod(0o755)
            state = self.monitor.poll()
        return state.sync_source, state.sources[0]


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def test_a_pps_counts_once_it_is_measured_and_no_longer_than_it_pulses(host):
    assert host.pulses([-40, 30, 10])[0] == "internal"
    claimed, source = host.pulses([-40, 60])
    assert (claimed, source.offset_ns, source.spread_ns, source.flagged) == ("gps", 15, 100, False)
    claimed, source = host.pulses([None] * 6)
    assert (claimed, "silent" in source.problem) == ("internal", True)


@pytest.mark.parametrize(
    ("offsets", "problem"),
    [
        ([0, 0, 101] * 3, "spreads by 101 ns; the limit is 100"),
        ([3 * 10**8] * 9, "reaches 300000000 ns"),
    ],
)
def test_a_pps_that_spreads_or_that_the_host_does_not_follow_is_flagged(host, offsets, problem):
    claimed, source = host.pulses(offsets)
    assert (claimed, source.flagged, problem in source.problem) == ("internal", True, True)


def test_a_device_alone_proves_nothing(host):
    host.put("sys/class/pps/pps0/assert", "0.000000000#0\n")
    assert host.pulses([None] * 3)[1].problem == "it has had no pulse"
    host.put("sys/class/pps/pps0/assert", "17.000000002#88\n")
    assert host.pulses([None] * 9)[0] == "internal"
    host.synchronized = False
    claimed, source = host.pulses([0] * 9)
    assert (claimed, "kernel" in source.problem) == ("internal", True)


def test_ptp_counts_when_the_host_follows_the_device_and_that_its_grandmaster(host):
    assert "pmc is not installed" in host.messages(present="")[1].problem
    assert host.messages(present="false")[1].problem == "ptp4l has no grandmaster"
    assert "silent" in host.messages(fresh=False)[1].problem
    assert host.messages(master_offset=-300)[0] == "ptp"
    assert host.messages(master_offset=10**8)[1].flagged
    host.messages(present="false")
    host.phc_offset_ns = 10**8
    claimed, source = host.messages()
    assert (claimed, source.offset_ns) == ("internal", pytest.approx(-(10**8), abs=5e6))


def test_the_real_kernel_answers():
    assert 0 <= TimeSources().kernel().max_error_ns <= 17 * SECOND
