import time

import numpy as np
import pytest

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec.verify import verify
from sensorloop.v1.job_pb2 import JOB_STATE_FAILED, JOB_STATE_FINISHED, JOB_STATE_STOPPED
from tests.processes import PATIENCE, eventually, take

MS = 1_000_000


def essence(sample):
    return (
        sample.channel,
        sample.sequence,
        sample.time_ns,
        sample.flags,
        sample.missed,
        bytes(sample.payload),
    )


def play(cluster, recording, **options):
    return cluster.jobs.create({"name": "play", "replay": {"recording": recording, **options}})


@pytest.fixture
def drive(up):
    """Half a second: a latched calibration stamped long before, 1 kHz of IMU and 20 frames."""
    with Writer(up.data / "drive.rec", overwrite=True) as out:
        out.channel("calibration", encoding="raw", latched=True).send(b"K", time_ns=-(10**18))
        imu, camera = (out.channel(name, encoding="raw") for name in ("imu", "camera"))
        for n in range(500):
            imu.send(b"%d" % n, time_ns=n * MS, missed=3 * (n == 40))
            if n % 25 == 0:
                camera.send(bytes([n // 25]) * 300_000, time_ns=n * MS, flags=1)
    return list(map(essence, Recording(up.data / "drive.rec").samples()))


def test_a_recording_misses_nothing_from_its_creation_to_its_stop(cluster, up):
    cluster.jobs.create({"name": "all", "record": {"channels": ["r/*"]}})
    live = cluster.subscribe("r/*")
    random = np.random.default_rng(0)
    publishers = [cluster.publisher(f"r/{n}", encoding="raw", rate_hz=n) for n in range(20)]
    cluster.publisher("unmatched", encoding="raw").send(b"", time_ns=0)
    for n in range(4000):
        publishers[n % 20].send(random.bytes(200_000 if n % 401 == 0 else n % 50), time_ns=n // 7)
    publishers[-1].flush()
    status = cluster.jobs.stop("all")
    assert (status.state, status.outputs["r/3"].samples) == (JOB_STATE_STOPPED, 200)
    sent = take(live, 4000)
    with Recording(up.data / "recordings" / "all") as rec:
        assert [(*essence(s), s.publish_ns) for s in rec.samples()] == [
            (*essence(s), s.publish_ns) for s in sent
        ]
        assert rec.channels["r/3"] == publishers[3].channel
    report = verify(up.data / "recordings" / "all")
    assert (report.sealed, report.problems) == (True, [])
    with pytest.raises(sensorloop.ConflictError, match="recording 'all' already"):
        cluster.jobs.create({"name": "all", "record": {}})
    assert not list((up.data / "jobs" / "recorder").glob("[!+]*"))


@pytest.mark.parametrize("name", ["../out", "/tmp/out", ".hidden", "", "a b", "x" * 129])
def test_a_recordings_name_stays_in_the_data_folder(cluster, name):
    with pytest.raises(sensorloop.InvalidError, match="no job name"):
        cluster.jobs.create({"name": name, "record": {}})


@pytest.mark.parametrize("rate", [1, 4])
def test_a_replay_gives_the_same_samples_in_order_and_never_early(
    cluster, up, drive, rate, shared_memory
):
    with sensorloop.connect(up.address, shared_memory=shared_memory) as loop:
        samples = loop.subscribe("calibration", "imu", "camera")
        play(cluster, "drive.rec", rate=rate)
        received = [(samples.receive(PATIENCE), time.monotonic_ns()) for _ in drive]
    assert [essence(sample) for sample, _ in received] == drive
    assert all(at >= sample.due_ns for sample, at in received)
    status = cluster.jobs.wait("play", timeout=PATIENCE)
    assert status.state == JOB_STATE_FINISHED
    assert "skipped 1000000000 s" in status.message
    # On a machine that stalls, the replay slows down and says so.
    origins = np.array([s.due_ns - s.time_ns / rate for s, _ in received[1:]])
    assert np.ptp(origins) < 100 or "could not keep the rate" in status.message
    assert not cluster.subscribe("calibration").wait(0.02)


def test_a_replay_waits_for_subscribers_and_starts_with_the_latched_sample(cluster, drive):
    play(cluster, "drive.rec", wait_for_subscribers=1, start_ns=480 * MS, channels=["[ci]*"])
    cluster.subscribe("something/else")
    eventually(lambda: "0 of 1" in cluster.jobs.status("play").message)
    assert list(map(essence, take(cluster.subscribe("imu", "calibration"), 21))) == [
        drive[0],
        *drive[-20:],
    ]


def test_a_replay_leaves_out_what_a_running_job_derives_afresh(cluster, up):
    size = {"width": 2, "height": 2}
    with Writer(up.data / "both.rec") as out:
        out.channel("labels", encoding="mono8", **size).send(b"abcd", time_ns=0)
        out.channel(
            "labels/encoded", encoding="zstd", pixel_format="mono8", source="labels", **size
        ).send(b"old", time_ns=0)
    cluster.jobs.create(
        {"name": "e", "encode": {"channels": "labels", "settings": {"profile": "labels"}}}
    )
    samples = cluster.subscribe("labels/encoded")
    assert "afresh: labels/encoded" in play(cluster, "both.rec").message
    assert take(samples, 1)[0].array().tobytes() == b"abcd"


def test_a_channel_whose_layout_changed_is_replayed_with_each(cluster, up):
    with Writer(up.data / "resized.rec") as out:
        for width in 1, 2, 1:
            with out.channel("resized", encoding="mono8", width=width, height=1) as camera:
                camera.send(bytes(width), time_ns=0)
    samples = cluster.subscribe("resized")
    play(cluster, "resized.rec")
    assert [sample.array().shape for sample in take(samples, 3)] == [(1, 1), (1, 2), (1, 1)]


def test_what_cannot_be_replayed_is_refused_at_once(cluster, up, drive, tmp_path):
    (tmp_path / "outside.rec").write_bytes((up.data / "drive.rec").read_bytes())
    (up.data / "link.rec").symlink_to(tmp_path / "outside.rec")
    for recording, options, message in (
        ("nothing", {}, "no recording 'nothing'"),
        (str(tmp_path / "outside.rec"), {}, "outside the data folder"),
        ("link.rec", {}, "outside the data folder"),
        ("../../config.yaml", {}, "outside the data folder"),
        ("drive.rec", {"rate": 0}, "from 0.1 to 10"),
        ("drive.rec", {"channels": ["lidar"]}, "no channel that matches lidar"),
    ):
        with pytest.raises(sensorloop.Error, match=message):
            play(cluster, recording, **options)
    cluster.publisher("imu", encoding="raw")
    with pytest.raises(sensorloop.ConflictError, match="imu is already published"):
        play(cluster, "drive.rec")


def test_damage_fails_the_replay_and_says_where(cluster, up, drive):
    data = (up.data / "drive.rec").read_bytes()
    (up.data / "hurt.rec").write_bytes(data.replace(b"\x13" * 9, b"\x13" * 8 + b"!", 1))
    play(cluster, "hurt.rec", rate=10)
    status = cluster.jobs.wait("play", timeout=PATIENCE)
    assert status.state == JOB_STATE_FAILED
    assert "fails its checksum" in status.message
    assert not cluster.subscribe("calibration").wait(0.02)


def test_a_services_own_wait_is_told_from_grpcs_deadline_whatever_it_says(cluster):
    with (
        cluster.images({"deadline": "scene"}) as images,
        pytest.raises(sensorloop.WaitError, match="deadline"),
    ):
        images.get(0.01)
