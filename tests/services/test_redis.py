import json
import shutil
import signal
import time

import pytest

import sensorloop
from sensorloop import Writer
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING
from tests.processes import Bus, Service, eventually, failure, run, take

HOUR_NS = 3600 * 10**9


@pytest.fixture
def host(redis_server, tmp_path):
    with Bus(tmp_path, f"{redis_server.config}host_name: a") as bus, bus.connect() as bus.loop:
        yield bus


def running(loop):
    return sorted(s.job.name for s in loop.jobs.list() if s.state == JOB_STATE_RUNNING)


def stored_jobs(server):
    fields = [field for key in server.client.keys("*:jobs:*") for field in server.client.hkeys(key)]
    return sorted(field.decode() for field in fields if field[:1].isalnum())


def names(found):
    return [info.name for info in found]


@pytest.mark.slow
def test_a_service_that_has_lost_its_folder_gets_its_jobs_from_redis(host, redis_server, tmp_path):
    loop = host.loop
    with Service(host, "recorder", tmp_path / "first") as first:
        loop.recordings.start("kept", "imu")
        loop.recordings.start("later-stopped", "imu")
        eventually(lambda: stored_jobs(redis_server) == ["kept", "later-stopped"])
        first.stop(signal.SIGKILL)
        with Service(host, "recorder", tmp_path / "second"):
            assert running(loop) == ["kept", "later-stopped"]
            loop.recordings.stop("later-stopped")
        # Its own files are the older ones now.
        first.start()
        assert running(loop) == ["kept"]
        first.stop()
        shutil.rmtree(tmp_path / "first")
        redis_server.client.config_set("requirepass", "another")
        first.start()
        assert running(loop) == []
        loop.recordings.start("meanwhile", "imu")
        redis_server.client.config_set("requirepass", redis_server.password)
        eventually(lambda: running(loop) == ["kept", "meanwhile"] == stored_jobs(redis_server))


def test_without_redis_data_flows_and_state_catches_up_when_it_returns(host, redis_server):
    loop = host.loop
    with Service(host, "recorder") as recorder:
        loop.recordings.start("before", "imu")
        eventually(lambda: stored_jobs(redis_server) == ["before"])
        # One that hangs is worse than one that refuses, and it comes back with stale jobs.
        redis_server.process.send_signal(signal.SIGSTOP)
        samples, imu = loop.subscribe("imu"), loop.publisher("imu", encoding="raw")
        loop.recordings.start("during", "imu")
        imu.send(b"x", time_ns=1)
        assert take(samples, 1)[0].payload == b"x"
        assert loop.recordings.stop("before").outputs["imu"].samples == 1
        assert names(loop.recordings.list(channels="imu"))[0] == "before"
        with pytest.raises(
            sensorloop.UnavailableError, match=r"Redis at 127\.0\.0\.1:\d+ cannot be"
        ):
            loop.recordings.list(all_hosts=True)
        recorder.stop(signal.SIGKILL)
        redis_server.process.send_signal(signal.SIGCONT)
        recorder.start()
        assert running(loop) == ["during"]
        eventually(lambda: stored_jobs(redis_server) == ["during"])

        redis_server.kill()
        eventually(
            lambda: '"} 0.0' in loop.monitor.metrics("bus").split("sensorloop_redis_up")[-1][:40]
        )
        redis_server.start()
        eventually(lambda: stored_jobs(redis_server) == ["during"])
        eventually(lambda: len(redis_server.client.keys("*:service:*")) == 2)
        catalog = f"sensorloop:catalog:a:{host.port}:recordings"
        eventually(lambda: {b"before", b"during"} < set(redis_server.client.hkeys(catalog)))


@pytest.mark.slow
def test_a_lease_is_given_up_at_a_stop_and_expires_after_a_kill(host, redis_server, tmp_path):
    def listed():
        return [(s.host.partition(":")[0], s.name) for s in host.loop.monitor.all_hosts()]

    (tmp_path / "b").mkdir()
    with Bus(tmp_path / "b", f"{redis_server.config}host_name: b") as other:
        with Service(other, "replay"):
            eventually(lambda: listed() == [("a", "bus"), ("b", "bus"), ("b", "replay")])
            rows = json.loads(
                run("status", "--all-hosts", "--json", "--address", host.address).stdout
            )
            assert rows[1]["host"] == f"b:{other.port}"
        assert listed() == [("a", "bus"), ("b", "bus")]
        other.process.kill()
        assert listed() == [("a", "bus"), ("b", "bus")]
        eventually(lambda: listed() == [("a", "bus")])
        assert redis_server.client.keys("*:service:a:*")


@pytest.mark.slow
def test_the_catalog_finds_other_hosts_recordings_and_is_rebuilt_from_files(
    host, redis_server, tmp_path
):
    (tmp_path / "b").mkdir()
    other = Bus(tmp_path / "b", f"{redis_server.config}host_name: b")

    def write(bus, name, channel, hours, **tags):
        (bus.data / "recordings").mkdir(parents=True, exist_ok=True)
        with Writer(bus.data / "recordings" / name, segment_bytes=1e9) as out:
            out.channel(channel, encoding="raw").send_many([b"", b""], [0, hours * HOUR_NS])
            out.tag(tags)

    def find(*tags, **query):
        return names(host.loop.recordings.list(*tags, all_hosts=True, **query))

    before_ns = time.time_ns()
    write(host, "own", "front/image", 1, car="7", rain="")
    write(other, "far", "lidar", 3, car="8")
    with Service(host, "recorder"), other, Service(other, "recorder"), other.connect() as far:
        eventually(lambda: find() == ["own", "far"])
        assert names(host.loop.recordings.list()) == ["own"]
        assert [find({"car": "8"}), find({"car": ""}), find({"rain": ""})] == [
            ["far"],
            ["own", "far"],
            ["own"],
        ]
        assert [find(channels="front/*"), find(channels=["lidar", "front/*"])] == [["own"], []]
        assert find(since_ns=before_ns + 2 * HOUR_NS) == ["far"]
        assert find(until_ns=before_ns) == find(since_ns=before_ns + 4 * HOUR_NS) == []

        far.recordings.tag("far", {"rain": "heavy"})
        eventually(lambda: find({"rain": "heavy"}) == ["far"])
        write(other, "copied", "can", 0)
        key = f"sensorloop:catalog:b:{other.port}:recordings"
        redis_server.client.hset(key, "junk", b"\xff")
        assert "catalog: 2" in run("recordings", "reindex", "--address", other.address).stdout
        assert not redis_server.client.hexists(key, "junk")
        options = (
            "--all-hosts",
            "--channel",
            "can",
            "--since",
            "2020-01-01",
            "--address",
            host.address,
        )
        assert run("recordings", *options).stdout.splitlines()[1].split()[:2] == [
            f"b:{other.port}",
            "copied",
        ]
        far.recordings.delete("far")
        eventually(lambda: find() == ["own", "copied"])


def test_without_the_setting_other_hosts_are_one_clear_error(bus):
    assert "the setting `redis` is empty" in failure(
        "status", "--all-hosts", "--address", bus.address
    )
    assert "2027-01-04" in run("recordings", "--since", "4/1/27").stderr
