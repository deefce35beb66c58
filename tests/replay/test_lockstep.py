import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from osi3.osi_groundtruth_pb2 import GroundTruth

import sensorloop
from sensorloop import Recording
from sensorloop.formats.osi_messages import osi_channel
from tests.osi.worlds import STEP_NS, car
from tests.osi.worlds import drive as traffic
from tests.processes import PATIENCE, eventually, python, take
from tests.replay.playing import MS, essence, on, recorded, to_the_end

LABELS = {"settings": {"profile": "labels"}}
FAULTS = [
    {"channel": "cam0", "type": "jitter", "jitter_us": 30_000},
    {"channel": "imu", "type": "drop", "probability": 0.2},
    {"channel": "lidar0", "type": "bit_flip", "probability": 0.5},
]


def algorithm(up, name, inputs, outputs, dawdle, shared_memory=True):
    """Answers each sample on each output, in an order and at a pace that vary. Gives its work."""
    loop = sensorloop.connect(up.address, name=name, shared_memory=shared_memory)
    samples, random = loop.subscribe(inputs), np.random.default_rng()
    publishers = [loop.publisher(output, encoding="raw") for output in outputs]

    def work():
        with loop:
            for sample in samples:
                time.sleep(dawdle * random.random())
                for publisher in random.permutation(publishers):
                    publisher.send(sample.payload, sample.time_ns)

    return work, samples


def run_pipeline(cluster, up, drive, dawdle, seed, record):
    cluster.jobs.create({"name": "e", "encode": {"channels": "cam0", **LABELS}})
    cluster.jobs.create({"name": record, "record": {}})
    stages = [
        algorithm(up, "detect", "cam0/encoded", ["boxes", "lanes"], dawdle),
        algorithm(up, "ground", "cam0", ["free"], 2 * dawdle, shared_memory=False),
        algorithm(up, "plan", ["boxes", "free"], ["brake"], dawdle),
    ]
    with ThreadPoolExecutor() as threads, cluster.subscribe() as samples:
        working = [threads.submit(work) for work, _ in stages]
        replay = cluster.replays.start(drive, lockstep=True, seed=seed, faults=FAULTS)
        taken = []
        while cluster.replays.list():
            while samples.wait(0.02):
                taken.append(next(samples))
        for _, subscription in stages:
            subscription.close()
        assert [future.result() for future in working] == [None] * 3
    assert replay.wait(PATIENCE).verdict == "untimed"
    cluster.jobs.stop("e")
    cluster.jobs.stop(record)
    return essence(taken), essence(Recording(up.data / "recordings" / record).samples())


def test_the_same_seed_gives_the_same_bytes_in_the_same_order_however_slow(cluster, up, drive):
    fast = run_pipeline(cluster, up, drive, 0, seed=1, record="fast")
    assert run_pipeline(cluster, up, drive, 0.005, seed=1, record="slow") == fast
    assert run_pipeline(cluster, up, drive, 0, seed=2, record="other")[0] != fast[0]
    names = [name for name, *_ in fast[0]]
    frames = [index for index, name in enumerate(names) if name == "cam0"]
    by_depth = ["cam0", "cam0/encoded", "free", "boxes", "brake", "lanes", "brake"]
    assert [names[index : index + 7] for index in frames] == [by_depth] * 20


def test_time_stands_until_the_subscriber_asks_for_the_next_sample(cluster, up, drive):
    with sensorloop.connect(up.address, name="debugger") as loop:
        slow, quick = loop.subscribe("cam0"), cluster.subscribe("imu", "cam0")
        watcher = cluster.subscribe(latest=True)
        replay = cluster.replays.start(drive, lockstep=True)
        assert [sample.channel for sample in take(quick, 2)] == ["imu", "cam0"]
        take(slow, 1)
        assert not quick.wait(0.1)
        eventually(lambda: "waiting in lockstep for debugger" in replay.status().message)
        replay.add_fault("cam0", "blackout", start_s=0.5)
        assert not slow.wait(0)
        assert take(quick, 1)[0].sequence == 1
        assert watcher.wait(PATIENCE)
        replay.stop()


def test_a_delay_changes_the_order_and_keeps_the_time(cluster, up, drive):
    samples = cluster.subscribe("imu", "cam0")
    late = {"channel": "cam0", "type": "delay", "delay_us": 50_000}
    cluster.replays.start(drive, lockstep=True, faults=[late])
    assert [(s.channel, s.time_ns) for s in to_the_end(samples)] == [
        (s.channel, s.time_ns)
        for s in sorted(
            recorded(up, drive, "imu", "cam0"),
            key=lambda s: s.time_ns + 50 * MS * (s.channel == "cam0"),
        )
    ]


def test_losing_a_participant_fails_the_run_and_names_it(cluster, up, drive):
    program = """
        with sensorloop.connect(sys.argv[1], name="fragile") as loop:
            samples = loop.subscribe("cam0")
            next(samples)
            print(flush=True)
            input()
    """
    replay = cluster.replays.start(drive, lockstep=True, wait_for_subscribers=1)
    with python(program, up.address) as process:
        process.stdout.readline()
    report = replay.wait(PATIENCE)
    assert report.verdict == "fail"
    assert "the subscriber fragile" in report.failures[0]
    assert not cluster.channels().channels


@pytest.mark.parametrize(("count", "verdict"), [(9, "fail"), (10, "untimed")])
def test_a_participant_may_leave_after_its_last_sample_and_no_sooner(
    cluster, up, drive, shared_memory, count, verdict
):
    unrelated = cluster.subscribe("radar")
    with sensorloop.connect(up.address, shared_memory=shared_memory) as loop:
        samples = loop.subscribe("lidar0")
        replay = cluster.replays.start(drive, lockstep=True)
        unrelated.close()
        take(samples, count)
    assert replay.wait(PATIENCE).verdict == verdict


def test_a_subscriber_that_comes_late_is_not_waited_for(cluster, drive):
    first = cluster.subscribe("imu")
    replay = cluster.replays.start(drive, lockstep=True, paused=True)
    late = cluster.subscribe("imu")
    replay.resume()
    assert essence(to_the_end(first)) == essence(take(late, 200))


def test_a_join_does_not_give_up_on_a_partner_because_another_subscriber_is_slow(cluster, drive):
    slow = cluster.subscribe("imu")
    join = cluster.join("cam0", "imu", max_age_ns=100 * MS, wait=0.03)
    late = {"channel": "imu", "type": "delay", "delay_us": 10_000}
    with ThreadPoolExecutor() as threads:
        cluster.replays.start(drive, lockstep=True, end_s=0.15, faults=[late])
        threads.submit(to_the_end, slow, lambda sample: time.sleep(0.06 * (sample.sequence == 9)))
        assert [others["imu"].sequence for _, others in take(join, 3)] == [0, 10, 20]
        join.close()


def test_a_rate_is_the_most_that_lockstep_goes_at(cluster, drive):
    samples, started = cluster.subscribe("imu"), time.monotonic()
    cluster.replays.start(drive, lockstep=True, rate=5)
    assert len(on("imu", to_the_end(samples))) == 200
    assert time.monotonic() - started > 0.199


def test_a_job_gives_up_the_outputs_of_an_input_that_has_gone(cluster, drive):
    cluster.jobs.create({"name": "e", "encode": {"channels": "cam0", **LABELS}})
    samples = cluster.subscribe("cam0/encoded")
    cluster.replays.start(drive, lockstep=True)
    assert len(to_the_end(samples)) == 20
    assert not cluster.channels().channels


def test_a_run_finds_nothing_left_of_the_one_before_in_the_jobs_between(cluster, write):
    with write() as out:
        camera = out.channel("cam", encoding="mono8", width=64, height=48)
        truth = out.channel(osi_channel("truth", GroundTruth))
        for n, frame in enumerate(traffic(car(1, 20), count=6)):
            camera.send(np.full((48, 64), n, np.uint8), time_ns=n * STEP_NS)
            truth.send(frame.SerializeToString(), time_ns=n * STEP_NS)
    rig = {"sensors": [{"name": "radar", "preset": "radar", "latency_ms": 80}]}
    cluster.jobs.create({"name": "e", "encode": {"channels": "cam"}})
    cluster.jobs.create({"name": "s", "sense": {"channel": "truth", "rig": rig}})
    runs = []
    for _ in range(2):
        with cluster.subscribe("cam/*", "truth/*") as samples:
            cluster.replays.start(out.path, lockstep=True)
            runs.append([])
            while cluster.replays.list():
                while samples.wait(0.01):
                    runs[-1].append(next(samples))
            assert not cluster.channels().channels
            runs[-1] += to_the_end(samples)
    assert len(on("cam/encoded", runs[0])) == len(on("truth/radar", runs[0])) == 6
    assert essence(runs[0]) == essence(runs[1])


def test_one_subscription_serves_run_after_run(cluster, drive):
    samples = cluster.subscribe("lidar0")
    for _ in range(2):
        replay = cluster.replays.start(drive, lockstep=True)
        assert len(to_the_end(samples)) == 10
        replay.wait(PATIENCE)
