import hashlib

import numpy as np
import pytest

import sensorloop
from tests.processes import PATIENCE, take
from tests.replay.playing import (
    MS,
    ZERO_NS,
    essence,
    flagged,
    on,
    played,
    recorded,
    sequences,
    to_the_end,
)

WINDOW = {"start_s": 0.1, "end_s": 0.2}
EVERYTHING = [
    {"channel": "*", "type": kind, "probability": 0.2, **fields}
    for kind, fields in {
        "delay": {"delay_us": 7000, "jitter_us": 20_000},
        "reorder": {},
        "drop": {},
        "duplicate": {},
        "freeze": {},
        "bit_flip": {},
        "clock_drift": {"drift_ppm": 100},
    }.items()
]


@pytest.fixture
def imu_with(cluster, drive):
    def play(kind, **fields):
        return played(cluster, drive, "imu", faults=[{"channel": "imu", "type": kind, **fields}])

    return play


def test_a_delay_moves_the_arrival_of_its_channel_alone_and_keeps_the_time(cluster, up, drive):
    fault = {"channel": "cam0", "type": "delay", "delay_us": 50_000, **WINDOW}
    samples = played(cluster, drive, "imu", "cam0", rate=2, end_s=0.4, faults=[fault])
    assert flagged(on("cam0", samples)) == [2, 3]
    assert not flagged(on("imu", samples))
    lags = [2 * s.due_ns - s.time_ns - 50 * MS * bool(s.flags) for s in samples]
    assert np.ptp(lags) < 100 or cluster.replays.get().report().slowed_s
    assert [s.time_ns for s in on("cam0", samples)] == [
        ZERO_NS + MS + 50 * MS * n for n in range(8)
    ]


def test_jitter_stays_within_its_bound_and_keeps_the_channels_order(cluster, drive):
    fault = {"channel": "cam0", "type": "jitter", "jitter_us": 30_000}
    delays, newest_ns = [], 0
    for sample in played(cluster, drive, "imu", "cam0", faults=[fault]):
        if sample.channel == "imu":
            newest_ns = sample.time_ns
        else:
            delays.append(newest_ns + MS - sample.time_ns)
    assert 0 <= min(delays) < 10 * MS < 20 * MS < max(delays) <= 30 * MS
    wild = {"channel": "imu", "type": "jitter", "jitter_us": 100_000}
    assert sequences(played(cluster, drive, "imu", faults=[wild])) == list(range(200))


def test_a_clock_fault_changes_the_time_and_not_the_order(cluster, up, drive):
    fault = {"channel": "imu", "type": "clock_offset", "offset_us": -20_000, "drift_ppm": 1000}
    samples = played(cluster, drive, faults=[fault | {"start_s": 0.5}])
    assert [s.channel for s in samples] == [s.channel for s in recorded(up, drive)]
    errors = [s.time_ns - ZERO_NS - 5 * MS * s.sequence for s in on("imu", samples)]
    assert errors == [0] * 100 + [-20 * MS + 5000 * n for n in range(100)]


def test_what_is_dropped_is_counted_even_at_the_end(cluster, drive, imu_with):
    kept = imu_with("drop", probability=0.3)
    assert 115 < len(kept) < 165
    assert [s.missed for s in kept] == (np.diff(sequences(kept), prepend=-1) - 1).tolist()
    assert sequences(imu_with("outage", **WINDOW)) == [*range(20), *range(40, 200)]
    samples = cluster.subscribe("imu")
    cluster.replays.start(
        drive, rate=10, faults=[{"channel": "imu", "type": "outage", "start_s": 0.9}]
    )
    assert (len(to_the_end(samples)), samples.missed) == (180, {"imu": 20})


def test_a_frozen_sensor_repeats_its_last_reading_with_new_times(imu_with):
    samples = imu_with("freeze", **WINDOW)
    assert [int(bytes(s.payload)) for s in samples] == [*range(20), *[19] * 20, *range(40, 200)]
    assert (sequences(samples), flagged(samples)) == (list(range(200)), list(range(20, 40)))


def test_a_duplicate_follows_its_original(imu_with):
    samples = imu_with("duplicate", start_s=0.1, duration_s=0.01)
    assert sequences(samples) == [*range(20), 20, 20, 21, 21, *range(22, 200)]
    assert flagged(samples) == [20, 21]


def test_a_reordered_sample_comes_just_after_the_next_and_none_is_lost(imu_with):
    samples = imu_with("reorder", start_s=0.975)
    assert sequences(samples)[194:] == [194, 196, 195, 198, 197, 199]
    assert flagged(samples) == [195, 197]


def test_one_that_has_no_next_comes_last_at_any_pace_and_meets_the_later_faults(cluster, drive):
    faults = [
        {"channel": "lidar0", "type": "reorder", "start_s": 0.85},
        {"channel": "lidar0", "type": "z_zero"},
    ]
    samples = played(cluster, drive, faults=faults)
    assert (samples[-1].channel, samples[-1].sequence) == ("lidar0", 9)
    assert not samples[-1].array()["z"].any()
    for pace in {"rate": 10}, {"lockstep": True}:
        assert essence(played(cluster, drive, faults=faults, **pace)) == essence(samples)


def test_a_seed_strikes_the_same_samples_whichever_other_clocks_are_played(cluster, two_clocks):
    spectrum = [{"hz": 50, "density": 1}, {"hz": 150, "density": 1}]
    faults = [
        {"channel": "behind", "type": "drop", "probability": 0.5},
        {"channel": "behind", "type": "imu_noise", "spectrum": spectrum},
    ]
    alone = played(cluster, two_clocks, "behind", faults=faults, channels="behind")
    assert 150 < len(alone) < 250
    assert essence(played(cluster, two_clocks, "behind", faults=faults)) == essence(alone)


def test_so_many_bits_are_flipped(imu_with):
    for sample in imu_with("bit_flip", bits=5, **WINDOW):
        difference = int.from_bytes(sample.payload) ^ int.from_bytes(b"%03d" % sample.sequence)
        assert difference.bit_count() == 5 * (20 <= sample.sequence < 40) == 5 * bool(sample.flags)


def test_a_seed_gives_the_same_at_any_rate_and_in_any_steps_and_the_file_stays(cluster, up, drive):
    before = hashlib.sha256((up.data / drive).read_bytes()).digest()
    expected = essence(played(cluster, drive, faults=EVERYTHING, seed=5))
    assert essence(played(cluster, drive, faults=EVERYTHING, seed=5, rate=10)) == expected
    assert essence(played(cluster, drive, faults=EVERYTHING, seed=5, lockstep=True)) == expected
    assert essence(played(cluster, drive, faults=EVERYTHING, seed=6)) != expected
    samples = cluster.subscribe()
    replay = cluster.replays.start(drive, faults=EVERYTHING, seed=5, paused=True)
    replay.step(10_000, channel="imu")
    assert essence(to_the_end(samples)) == expected
    assert hashlib.sha256((up.data / drive).read_bytes()).digest() == before


def test_faults_come_and_go_while_it_plays_and_the_report_has_them(cluster, drive):
    samples = cluster.subscribe("gyro")
    replay = cluster.replays.start(drive, channels="imu", rename={"imu": "gyro"}, paused=True)
    replay.step(10)
    late = replay.add_fault("gyro", "delay", delay_us=22_000)
    replay.step(10)
    assert [fault.id for fault in replay.status().faults] == [late.id] == [1]
    replay.remove_fault(late.id)
    replay.step(20)
    replay.add_fault("imu", "outage")
    replay.add_fault("imu", "drop", probability=0)
    with pytest.raises(sensorloop.NotFoundError, match="no fault 1"):
        replay.remove_fault(1)
    assert not replay.remove_fault().faults
    replay.control(paused=False, rate="unlimited")
    taken = to_the_end(samples)
    assert sequences(taken) == list(range(200))
    first, *others = replay.wait(PATIENCE).faults
    # Those just after it wait behind the last that was delayed.
    assert flagged(taken) == list(range(10, 10 + first.samples + 4))
    assert (first.added_s, [other.samples for other in others]) == (0.045, [0, 0])


def test_a_fault_on_a_channel_that_a_job_derives_afresh_is_refused(cluster, write):
    with write() as out:
        out.channel("cam", encoding="mono8", width=1, height=1).send(b"x", time_ns=0)
        out.channel("cam/encoded", encoding="raw", source="cam").send(b"", time_ns=0)
    cluster.jobs.create({"name": "e", "encode": {"channels": "cam"}})
    with pytest.raises(sensorloop.InvalidError, match="put it on that job's input"):
        cluster.replays.start(out.path, faults=[{"channel": "cam/encoded", "type": "drop"}])


def test_what_is_still_delayed_at_a_stop_is_counted_as_lost(cluster, drive):
    samples = cluster.subscribe("imu")
    fault = {"channel": "imu", "type": "delay", "delay_us": 5e6}
    replay = cluster.replays.start(drive, faults=[fault], paused=True)
    replay.step(2, channel="cam0")
    replay.stop()
    assert (to_the_end(samples), samples.missed) == ([], {"imu": 11})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"type": "melt"}, "there are delay, jitter"),
        ({"type": "delay"}, "needs delay_us"),
        ({"type": "delay", "delay_us": -1}, "from 0 to 60,000,000"),
        ({"type": "delay", "delay_us": "NaN"}, "not nan"),
        ({"type": "delay", "delay_ms": 1}, "no field named"),
        ({"type": "drop", "id": 2**32 - 1}, "id is at most"),
        ({"type": "drop", "sigma": 1}, "no field sigma"),
        ({"type": "drop", "probability": 30}, "from 0 to 1"),
        ({"type": "drop", "start_s": 0.5, "end_s": 0.4}, "holds nothing"),
        ({"type": "drop", "start_s": 50}, "holds nothing"),
        ({"type": "drop", "channel": "radar"}, "it has calibration, cam0, imu, lidar0"),
        ({"type": "drop", "channel": ""}, "needs channel"),
        ({"type": "z_zero", "channel": "cam0"}, "cam0 holds mono8, not points"),
        ({"type": "z_zero", "channel": "*"}, "not points"),
        ({"type": "insert_points", "channel": "lidar0"}, "needs position"),
        ({"type": "blackout", "channel": "lidar0"}, "not pictures"),
        ({"type": "can_signal", "channel": "lidar0"}, "not CAN frames"),
        ({"type": "remove_object", "object_id": 1}, "imu holds raw, not osi3.GroundTruth"),
        ({"type": "imu_noise"}, "no readings with accel"),
    ],
)
def test_a_fault_that_does_not_fit_is_refused_when_it_is_added(cluster, drive, fault, message):
    samples = cluster.subscribe("imu")
    replay = cluster.replays.start(drive, paused=True)
    with pytest.raises(sensorloop.Error, match=message):
        replay.add_fault(**{"channel": "imu", **fault})
    assert not replay.step(2).faults
    assert not take(samples, 1)[0].flags
