import os
import signal
import time

import numpy as np
import pytest

import sensorloop
from sensorloop import Flag, Writer
from tests.processes import PATIENCE, eventually, take
from tests.replay.playing import MS, ZERO_NS, essence, on, played, recorded, sequences, to_the_end


def rising(values):
    return (np.diff(values) > 0).all()


def restart_replay_service(up):
    pid = up.listed()["replay"].pid
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: (new := up.listed().get("replay")) and new.pid != pid)


@pytest.fixture(scope="module")
def film(up):
    """Two seconds at 20 Hz with a keyframe every ten; picture n is all 5n."""
    import av

    codec = av.Codec("libx264", "w").create("video")
    codec.width, codec.height, codec.pix_fmt = 16, 16, "yuv420p"
    codec.options = {"tune": "zerolatency", "x264-params": "keyint=10:scenecut=0:qp=0"}
    with Writer(up.data / "film.rec") as out:
        video = out.channel("film", encoding="h264", width=16, height=16, pixel_format="mono8")
        for n in range(40):
            frame = av.VideoFrame.from_ndarray(np.full((24, 16), 5 * n, np.uint8), "yuv420p")
            (packet,) = codec.encode(frame)
            video.send(bytes(packet), time_ns=n * 50 * MS, flags=int(packet.is_keyframe))
    return "film.rec"


def test_several_replays_run_at_once_with_their_own_names_and_ranges(cluster, up, drive):
    left, right = cluster.subscribe("left/*"), cluster.subscribe("r_*")
    cluster.replays.start(drive, "l", prefix="left", channels="cam*", end_s=0.2, paused=True)
    cluster.replays.start(
        drive, "r", prefix="r_", rename={"imu": "gyro"}, channels="imu", start_s=0.9, paused=True
    )
    assert [status.name for status in cluster.replays.list()] == ["l", "r"]
    with pytest.raises(sensorloop.InvalidError, match="name one of l, r"):
        cluster.replays.get().resume()
    for name in "lr":
        cluster.replays.get(name).resume()
    assert [(s.channel, s.sequence) for s in to_the_end(left)] == [
        ("left/cam0", n) for n in range(4)
    ]
    assert [(s.channel, s.sequence) for s in to_the_end(right)] == [
        ("r_gyro", n) for n in range(180, 200)
    ]


def test_pauses_and_changes_of_rate_neither_lose_nor_repeat(cluster, up, drive):
    samples = cluster.subscribe()
    replay = cluster.replays.start(drive, rate=0.5)
    taken = take(samples, 5)
    for rate in 2, 0.1, "0.3x":
        status = replay.pause()
        while not taken or taken[-1].time_ns < status.position_ns:
            taken += take(samples, 1)
        assert status.paused
        assert not samples.wait(0.05)
        assert replay.set_rate(rate).paused
        replay.resume()
        taken += take(samples, 3)
    replay.set_rate("unlimited")
    assert essence(taken + to_the_end(samples)) == essence(recorded(up, drive))


@pytest.mark.parametrize("rate", [0.1, 10])
def test_due_times_follow_the_rate(cluster, drive, rate):
    samples = played(cluster, drive, "imu", rate=rate, end_s=rate / 10)
    steps = np.diff([sample.due_ns for sample in samples])
    assert np.median(steps) == pytest.approx(5 * MS / rate, abs=3) or len(steps) == 1
    assert steps.min() >= 5 * MS / rate - 3


def test_steps_send_so_many_samples_or_all_up_to_one_of_a_channel(cluster, up, drive):
    samples, expected = cluster.subscribe(), recorded(up, drive)
    replay = cluster.replays.start(drive, paused=True)
    replay.step()
    replay.step(3)
    assert essence(take(samples, 4)) == essence(expected[:4])
    assert replay.step(2, channel="cam0").position_s == pytest.approx(0.101)
    assert essence(take(samples, 22)) == essence(expected[4:26])
    assert not samples.wait(0.05)


def test_a_seek_brings_the_latched_sample_and_goes_both_ways(cluster, drive):
    samples = cluster.subscribe("calibration", "imu")
    replay = cluster.replays.start(drive, channels=["calibration", "imu"], paused=True)
    for where, number in ({"to_s": 0.5}, 100), ({"by_s": -0.25}, 50), ({"to_ns": ZERO_NS}, 0):
        replay.seek(**where)
        replay.step(2)
        assert [bytes(s.payload) for s in take(samples, 2)] == [b"K", b"%03d" % number]
    with pytest.raises(sensorloop.InvalidError, match="goes from 0 to 1 s"):
        replay.control(to_s=7, paused=False)
    assert replay.status().paused


def test_a_seek_while_playing_lets_what_was_sent_play_out_once(cluster, drive):
    samples = cluster.subscribe("imu")
    replay = cluster.replays.start(drive, rate=0.1)
    taken = take(samples, 2)
    replay.control(to_s=0.95, rate=10)
    numbers = sequences(taken + to_the_end(samples))
    assert numbers == [*range(len(numbers) - 10), *range(190, 200)]


def test_video_starts_at_a_keyframe_after_a_seek_and_in_each_lap(cluster, film):
    samples = cluster.subscribe("film")
    replay = cluster.replays.start(film, paused=True)
    replay.step(3)
    replay.control(to_s=1.7, paused=False, rate="unlimited")
    assert [s.array()[0, 0] // 5 for s in to_the_end(samples)] == [0, 1, 2, *range(30, 40)]
    replay.wait(PATIENCE)
    laps = played(cluster, film, "film", start_s=0.75, end_s=1.1, laps=2)
    assert [s.array()[0, 0] // 5 for s in laps] == [*range(10, 22)] * 2
    assert rising([s.time_ns for s in laps])


def test_a_late_subscriber_gets_the_latched_sample_and_video_from_a_keyframe(cluster, drive, film):
    early = cluster.subscribe("film", "calibration")
    cluster.replays.start(drive, paused=True).step(5)
    cluster.replays.start(film, paused=True).step(13)
    take(early, 14)
    late = take(cluster.subscribe("film", "calibration"), 4)
    assert [s.array()[0, 0] // 5 for s in on("film", late)] == [10, 11, 12]
    assert on("calibration", late)[0].payload == b"K"


def test_dropped_video_never_gives_a_wrong_picture(cluster, film):
    outage = {"channel": "film", "type": "outage", "start_s": 0.2, "end_s": 0.3}
    for sample in played(cluster, film, "film", faults=[outage]):
        if 4 <= sample.sequence < 10:
            with pytest.raises(sensorloop.DecodeError):
                sample.array()
        else:
            assert sample.array()[0, 0] == 5 * sample.sequence


def test_time_and_sequence_keep_rising_across_laps(cluster, drive):
    samples = played(cluster, drive, laps=3)
    imu = on("imu", samples)
    assert sequences(imu) == list(range(600))
    assert [s.time_ns for s in imu] == [ZERO_NS + 5 * MS * n for n in range(600)]
    assert [bytes(s.payload) for s in imu] == [b"%03d" % n for n in range(200)] * 3
    assert sequences(on("calibration", samples)) == [0, 1, 2]
    assert (np.diff([s.time_ns for s in samples]) >= 0).all()
    part = played(cluster, drive, "imu", laps=2, start_s=0.1, end_s=0.2, rate=10)
    assert set(np.diff([s.time_ns for s in part])) == {5 * MS}
    assert rising(sequences(part))


def test_a_loop_goes_on_until_it_is_stopped(cluster, drive):
    samples = cluster.subscribe("lidar0")
    replay = cluster.replays.start(drive, loop=True, rate=10)
    assert sequences(take(samples, 25)) == list(range(25))
    assert replay.status().lap >= 2
    replay.stop()
    assert not cluster.replays.list()


def test_the_clock_channel_ticks_through_silences_and_laps(cluster, drive):
    samples = played(cluster, drive, channels="lidar0", clock_channel="clock", laps=2)
    ticks = on("clock", samples)
    assert [s.time_ns for s in ticks] == [ZERO_NS + (2 + 10 * n) * MS for n in range(191)]
    assert ticks[5].array()["position_ns"] == ticks[5].time_ns
    assert (np.diff([s.time_ns for s in samples]) >= 0).all()


def test_timestamps_can_be_scaled_with_the_rate_or_moved_to_now(cluster, drive):
    scaled = played(cluster, drive, "imu", rate=10, timestamps="scaled")
    assert [s.time_ns for s in scaled] == [ZERO_NS + n * MS // 2 for n in range(200)]
    before = time.time_ns()
    moved = played(cluster, drive, "imu", rate=10, timestamps="now")
    assert before < moved[0].time_ns < moved[-1].time_ns < time.time_ns()
    assert np.ptp([s.time_ns - s.due_ns for s in moved]) < 1000
    hurried = played(cluster, drive, "imu", rate="unlimited", timestamps="now")
    assert (np.diff([s.time_ns for s in hurried]) > 0).all()


def test_channels_on_different_clocks_keep_their_order_of_arrival(cluster, write):
    sent = []
    with write() as out:
        clocks = {
            "gps": (14 * 10**17, MS),
            "simulation": (0, 3 * MS),
            "ptp": (17 * 10**17, MS // 2),
        }
        senders = {clock: out.channel(clock, encoding="raw", clock=clock) for clock in clocks}
        for n, clock in enumerate(np.random.default_rng(0).choice(list(clocks), 30_000)):
            senders[clock].send(b"", time_ns=clocks[clock][0] + n * clocks[clock][1], sequence=n)
            sent.append((clock, n))
    assert [(s.channel, s.sequence) for s in played(cluster, out.path)] == sent


def test_clocks_that_were_written_one_after_the_other_go_by_their_offsets(cluster, write):
    with write() as out:
        for shift, clock in enumerate(["gps", "ptp"]):
            out.relate_clock(clock, shift * 10**15, shift * MS)
            times = shift * 10**15 + np.arange(3) * 2 * MS
            out.channel(clock, encoding="raw", clock=clock).send_many([b""] * 3, times)
    assert [s.channel for s in played(cluster, out.path)] == ["gps", "ptp"] * 3


def test_samples_stamped_zero_cause_no_wait_and_do_not_shift_the_seconds(cluster, write):
    with write() as out:
        times = [0, 0, *(17 * 10**17 + n * MS for n in range(10))]
        out.channel("imu", encoding="raw").send_many([b""] * 12, times)
    assert len(played(cluster, out.path, rate=1)) == 12
    assert cluster.replays.get().report().skipped_s == 1.7e9
    assert sequences(played(cluster, out.path, start_s=0.008)) == [10, 11]
    assert rising([s.time_ns for s in played(cluster, out.path, laps=9)[2:]])


def test_behind_a_full_subscriber_all_channels_slow_together_and_it_says_so(cluster, write):
    with write() as out:
        heavy, light = (out.channel(name, encoding="raw") for name in ("heavy", "light"))
        for n in range(60):
            heavy.send(bytes(1 << 20), time_ns=2 * n * MS)
            light.send(b"", time_ns=(2 * n + 1) * MS)
    samples = cluster.subscribe(queue_bytes=1)
    replay = cluster.replays.start(out.path, rate=0.5)
    eventually(lambda: cluster.channels().subscribers[0].backlog_bytes > 16 << 20)
    time.sleep(0.4)
    assert [s.time_ns for s in to_the_end(samples)] == [n * MS for n in range(120)]
    report = replay.wait(PATIENCE)
    assert (report.verdict, report.slowed_s > 0) == ("fail", True)
    assert "could not keep the rate" in cluster.jobs.status(replay.name).message


def test_a_gap_after_the_last_sample_reaches_the_subscriber(cluster, write):
    with write() as out:
        imu = out.channel("imu", encoding="raw")
        imu.send(b"", time_ns=0)
        imu.send(b"", time_ns=1, missed=2)
        out.gap(imu.channel, 5)
    samples = cluster.subscribe("imu")
    cluster.replays.start(out.path)
    assert [s.missed for s in to_the_end(samples)] == [0, 2]
    assert samples.missed == {"imu": 7}


def test_an_empty_recording_ends_at_once_even_in_a_loop(cluster, write):
    with write() as out:
        out.channel("imu", encoding="raw")
    assert played(cluster, out.path, loop=True) == []


def test_a_restart_keeps_the_lap_the_rate_the_pause_and_the_faults(cluster, up, drive):
    samples = cluster.subscribe("imu")
    replay = cluster.replays.start(drive, channels="imu", laps=2, paused=True)
    replay.add_fault("imu", "clock_offset", offset_us=1)
    replay.control(rate="unlimited", step={"count": 250})
    cluster.replays.start(drive, "steps", channels="cam0", lockstep=True, paused=True).step()
    taken = take(samples, 250)
    restart_replay_service(up)
    assert eventually(replay.status).paused
    assert "lockstep cannot go on" in cluster.jobs.status("steps").message
    replay.resume()
    taken += take(samples, 150)
    assert [s.time_ns for s in taken] == [ZERO_NS + 1000 + 5 * MS * n for n in range(400)]
    assert sequences(taken) == list(range(400))
    assert {s.flags for s in taken} == {Flag.INJECTED}


def test_a_restart_neither_loses_nor_repeats_nor_sends_scaled_time_backwards(
    cluster, up, drive, two_clocks, write
):
    with write() as out:
        out.channel("can", encoding="raw").send_many([b""] * 90, np.arange(90) // 30)
    # For each: the job, how many steps it takes before the restart, and its samples in all.
    scaled = {"channels": "imu", "timestamps": "scaled", "clock_channel": "clock", "rate": 0.1}
    runs = [
        (two_clocks, {}, 201, 800),
        (out.path, {"laps": 2}, 130, 180),
        (drive, scaled, 151, 300),
    ]
    replays = []
    for number, (recording, fields, steps, _) in enumerate(runs):
        samples = cluster.subscribe(f"{number}/*", *["clock"] * (recording is drive))
        replay = cluster.replays.start(recording, prefix=str(number), paused=True, **fields)
        replay.step(steps)
        replays.append((replay, samples, take(samples, steps)))
    restart_replay_service(up)
    for (replay, samples, taken), (_, _, steps, count) in zip(replays, runs, strict=True):
        eventually(replay.status)
        replay.step(count - steps)
        taken += take(samples, count - steps)
        for name in {sample.channel for sample in taken}:
            assert sequences(on(name, taken)) == list(range(len(on(name, taken))))
    imu = on("2/imu", replays[-1][2])
    assert [s.time_ns for s in imu] == [ZERO_NS + 50 * MS * n for n in range(200)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rate": 11}, "from 0.1 to 10, or unlimited"),
        ({"rate": "NaN"}, "rate"),
        ({"start_s": 2}, "the last sample is at 0.995 s"),
        ({"start_s": 0.5, "end_s": 0.5}, "nothing to play"),
        ({"end_s": "Infinity"}, "a number of seconds"),
        ({"rename": {"imu": "cam0"}}, "two of the replay's channels are called cam0"),
        ({"rename": {"radar": "x"}}, "cannot rename radar"),
        ({"prefix": "a*"}, "no channel name"),
        ({"clock_channel": "imu"}, "called imu"),
        ({"clock_channel": "clock", "clock_hz": 1e9}, "clock_hz"),
        ({"timestamps": "later"}, "recorded, scaled, now"),
        ({"timestamps": "now", "lockstep": True}, "cannot be repeated"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing_behind(cluster, drive, fields, message):
    with pytest.raises(sensorloop.Error, match=message):
        cluster.replays.start(drive, **fields)
    assert not cluster.replays.list()
    assert not cluster.channels().channels


def test_a_folder_of_links_to_the_outside_is_refused(cluster, up, drive, tmp_path):
    (tmp_path / "outside.rec").write_bytes((up.data / drive).read_bytes())
    (up.data / "linked").mkdir()
    (up.data / "linked" / "000000.rec").symlink_to(tmp_path / "outside.rec")
    with pytest.raises(sensorloop.InvalidError, match="outside the data folder"):
        cluster.replays.start("linked")
