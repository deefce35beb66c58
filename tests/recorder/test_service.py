import json
import time

import grpc
import numpy as np
import pytest

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec.verify import verify
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop.v1.recorder_pb2_grpc import RecorderServiceStub
from tests.processes import PATIENCE, eventually, take
from tests.rec.drives import MS, drive, everything, picture_number
from tests.recorder.service import KEY

pytestmark = pytest.mark.usefixtures("service")


@pytest.fixture
def stub(bus):
    with grpc.insecure_channel(f"127.0.0.1:{bus.listed()['recorder'].port}") as channel:
        yield RecorderServiceStub(channel)


def small(client, name, **settings):
    with client.recordings.writer(name, **settings) as out:
        out.channel("a", encoding="raw").send_many([b"x", b"yz"], [0, 10**9])


def test_twenty_channels_at_1_khz_lose_no_first_sample_in_any_of_several_recordings(
    client, service
):
    early = [client.publisher(f"k/{n}", encoding="raw") for n in range(10)]
    client.recordings.start("every", "k/*", segment_gb=0.0001, compress=True, encrypt=True)
    client.recordings.start("some", ["k/1", "k/1?"])
    live = client.subscribe("k/*")
    publishers = early + [client.publisher(f"k/{n}", encoding="raw") for n in range(10, 20)]
    random = np.random.default_rng(0)
    for tick in range(200):
        for publisher in publishers:
            publisher.send(random.bytes(tick % 70), time_ns=tick * MS)
        time.sleep(0.001)
    publishers[-1].flush()
    for name in "every", "some":
        client.recordings.stop(name)
    sent = [(*s[:7], bytes(s.payload)) for s in take(live, 4000)]
    assert everything(service.recordings / "every", KEY) == sent
    assert everything(service.recordings / "some") == [s for s in sent if s[0].startswith("k/1")]
    info = client.recordings.describe("every")
    assert (info.segments > 1, info.sealed, info.encrypted, info.compressed) == (True,) * 4
    stored = [p.read_bytes() for p in (service.log, *service.data.rglob("*.*")) if p.is_file()]
    assert not any(secret in data for data in stored for secret in (KEY, KEY.hex().encode()))


def test_a_running_recording_is_flushed_annotated_and_described_but_not_deleted(client, service):
    silent = client.publisher("run/silent", encoding="raw")
    client.recordings.start("run", "run/*", tags={"car": "7", "road": "wet"})
    with client.publisher("run/imu", encoding="raw", clock="simulation") as imu:
        imu.send_many([b"x"] * 500, np.arange(500) * MS)
    assert client.recordings.flush("run") == 500
    assert len(everything(service.recordings / "run")) == 500
    assert client.recordings.mark("run", "brake", g=0.8) == "run"
    client.recordings.tag("run", {"road": None, "driver": "b"})
    client.recordings.attach("run", "car.dbc", b"BO_")
    info = client.recordings.describe("run")
    assert (info.active, info.closed, info.tags) == (True, False, {"car": "7", "driver": "b"})
    assert [(c.channel.name, c.count) for c in info.channels] == [
        (silent.channel.name, 0),
        ("run/imu", 500),
    ]
    assert [(m.name, m.time_ns, json.loads(m.details_json)) for m in info.marks] == [
        ("brake", 499 * MS, {"g": 0.8})
    ]
    assert [(a.name, a.size) for a in info.attachments] == [("car.dbc", 3)]
    (active,) = client.recordings.status().recordings
    assert (active.name, active.samples, active.durable_samples) == ("run", 500, 500)
    assert service.metrics()["sensorloop_recorder_durable_samples_total", "run"] == 500
    with pytest.raises(sensorloop.ConflictError, match="still being written"):
        client.recordings.delete("run")
    client.recordings.stop("run")
    with pytest.raises(sensorloop.NotFoundError, match="being written"):
        client.recordings.flush("run")


def test_recordings_are_listed_by_tag_downloaded_byte_for_byte_and_deleted(
    client, service, tmp_path
):
    small(client, "wet", tags={"list": "", "road": "wet"})
    with client.recordings.writer("dry", tags={"list": "", "road": "dry"}, segment_gb=0.002) as out:
        out.channel("a", encoding="raw").send_many([bytes(900_000)] * 5, range(5))
    assert [info.name for info in client.recordings.list({"list": ""})] == ["wet", "dry"]
    assert [(i.name, i.samples, i.seconds) for i in client.recordings.list({"road": "wet"})] == [
        ("wet", 2, 1)
    ]
    copy = client.recordings.download("dry", tmp_path / "copy")
    files = [
        {p.name: p.read_bytes() for p in f.iterdir()} for f in (copy, service.recordings / "dry")
    ]
    assert (files[0] == files[1], len(files[0]) > 1) == (True, True)
    with pytest.raises(sensorloop.ConflictError, match="exists"):
        client.recordings.download("wet", copy)
    client.recordings.delete("dry")
    assert not list(service.recordings.glob("*dry*")) + list(service.recordings.glob(".*"))
    with pytest.raises(sensorloop.NotFoundError, match="no recording 'dry'"):
        client.recordings.download("dry", tmp_path / "again")
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_a_finished_recording_is_annotated_in_a_segment_of_its_own(client, service):
    small(client, "later", tags={"a": "1"}, encrypt=True)
    before = (first := service.recordings / "later" / "000000.rec").read_bytes()
    client.recordings.mark("later", "confidential")
    client.recordings.tag("later", {"b": "2"})
    with Recording(first.parent, KEY) as rec:
        assert (rec.tags, [mark.name for mark in rec.marks]) == (
            {"a": "1", "b": "2"},
            ["confidential"],
        )
    assert b"confidential" not in first.with_name("000001.rec").read_bytes()
    assert (first.read_bytes(), verify(first.parent).problems) == (before, [])


@pytest.mark.parametrize(
    "name", ["..", "../outside", "/tmp", "", ".", "a/../..", "a\0", "link", "inner"]
)
def test_no_name_reaches_outside_the_data_folder(stub, service, tmp_path, name):
    Writer(outside := tmp_path / "000000.rec").close()
    (service.recordings / "inner").mkdir(exist_ok=True)
    links = {
        service.recordings / "link": tmp_path,
        service.recordings / "inner" / "000000.rec": outside,
    }
    for link, target in links.items():
        link.unlink(missing_ok=True)
        link.symlink_to(target)
    tags = pb.Annotations(tags={"a": "b"})
    for call in (
        lambda: stub.DescribeRecording(pb.DescribeRecordingRequest(name=name)),
        lambda: list(stub.DownloadRecording(pb.DownloadRecordingRequest(name=name))),
        lambda: stub.DeleteRecording(pb.DeleteRecordingRequest(name=name)),
        lambda: stub.AnnotateRecording(pb.AnnotateRecordingRequest(name=name, annotations=tags)),
        lambda: list(stub.Record(iter([pb.RecordRequest(name=name)]))),
    ):
        with pytest.raises(grpc.RpcError) as refusal:
            call()
        assert refusal.value.code() in (
            grpc.StatusCode.INVALID_ARGUMENT,
            grpc.StatusCode.ALREADY_EXISTS,
        )
    assert list(tmp_path.iterdir()) == [outside]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"segment_gb": -1}, "segment_gb is at least"),
        ({"segment_seconds": "NaN"}, "segment_seconds is at least"),
        ({"ring": {}}, "before_seconds is above 0"),
        ({"tags": {"": "x"}}, "a tag's name"),
        ({"mark_on": [""]}, "a pattern has"),
        ({"compression": True}, "no field named"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bad_settings_are_refused_and_leave_the_name_free(client, service, settings, message):
    for begin in client.recordings.start, client.recordings.writer:
        with pytest.raises(sensorloop.InvalidError, match=message):
            begin("refused", **settings)
        assert not (service.recordings / "refused").exists()


def test_a_program_records_without_the_bus_as_it_would_into_a_file(client, service, tmp_path):
    on_the_bus = client.subscribe("imu")
    frames = np.random.default_rng(0).integers(0, 256, (20, 3_000_000), np.uint8)
    for out in client.recordings.writer("direct"), Writer(tmp_path / "local.rec"):
        with out:
            drive(out)
            eventually(lambda out=out: out.durable == 81)
            out.channel("frames", encoding="raw").send_many(frames, np.arange(20) + 50 * MS)
            out.mark("end")
            out.flush()
            assert out.durable == 101
    remote, local = (everything(p) for p in (service.recordings / "direct", tmp_path / "local.rec"))
    assert [s[:3] + s[4:] for s in remote] == [s[:3] + s[4:] for s in local]
    with Recording(service.recordings / "direct") as rec:
        assert picture_number(next(rec.samples("camera", start_ns=25 * MS))) == 25
        assert (len(rec.marks), rec.interruptions()) == (1, [])
    assert verify(service.recordings / "direct").sealed
    assert not on_the_bus.wait(0)
    with pytest.raises(sensorloop.ConflictError, match="recording 'direct' already"):
        client.recordings.writer("direct")


@pytest.mark.parametrize("ending", ["last", "silence", "nonsense"])
def test_plain_stubs_record_and_whatever_ends_the_call_the_file_is_sealed(stub, client, ending):
    first = pb.RecordRequest(
        name=ending, channels={3: {"name": "gnss", "encoding": "raw"}}, flush=True
    )
    first.batches.add(stream=3, time_ns=[1, 2], payload=b"abcd")
    more = {
        "last": [pb.RecordRequest(last=True)],
        "silence": [],
        "nonsense": [pb.RecordRequest(batches=[{"stream": 9, "time_ns": [3]}])],
    }[ending]
    call = stub.Record(iter([first, *more]), timeout=PATIENCE)
    assert next(call) == pb.RecordResponse(handled=1, durable_samples=2)
    assert ("stream 9, which has no channel" in str(_rest(call))) == (ending == "nonsense")
    info = client.recordings.describe(ending)
    assert (info.samples, info.sealed, info.interruptions) == (2, True, ending != "last")


def _rest(call):
    try:
        return list(call)
    except grpc.RpcError as error:
        return error.details()


def test_a_clock_that_drifts_is_flagged_in_the_file_the_status_and_the_metrics(
    stub, client, service
):
    def requests():
        channels = {
            n: {"name": name, "encoding": "raw", "rate_hz": 10}
            for n, name in enumerate(["good", "fast"])
        }
        request = pb.RecordRequest(name="clocks", channels=channels)
        host_ns = np.delete(np.arange(300), [100, 101, 200]) * 10**8
        for stream, ppm in enumerate([0, 200]):
            times = host_ns + host_ns * ppm // 10**6
            request.batches.add(stream=stream, time_ns=times, publish_ns=host_ns + 5 * MS)
        yield request
        seen.update(
            eventually(
                lambda: (
                    (m := service.metrics()).get(("sensorloop_clock_drifting", "fast", "clocks"))
                    and m
                )
            )
        )
        yield pb.RecordRequest(last=True)

    seen = {}
    list(stub.Record(requests(), timeout=2 * PATIENCE))
    assert seen["sensorloop_clock_drift_ppm", "fast", "clocks"] == pytest.approx(200)
    assert seen["sensorloop_clock_offset_seconds", "good", "clocks"] == pytest.approx(0.005)
    assert seen["sensorloop_clock_gaps_total", "good", "clocks"] == 2
    health = client.recordings.describe("clocks").clock_health
    assert [(c.channel, round(c.drift_ppm), c.drifting, c.gaps) for c in health.channels] == [
        ("fast", 200, True, 2),
        ("good", 0, False, 2),
    ]
    assert seen["sensorloop_host_clock_sync", health.host.sync_source] == 1


def test_what_is_over_a_limit_does_not_end_a_recording_without_the_bus(client):
    with client.recordings.writer("limits", tags={str(n): "" for n in range(256)}) as out:
        out.attach("first", bytes(1000))
        for excess in lambda: out.tag({"more": ""}), lambda: out.attach("b", bytes(2**26 - 1000)):
            with pytest.raises(sensorloop.LimitError):
                excess()
        out.channel("a", encoding="raw").send(b"", time_ns=0)
    assert client.recordings.describe("limits").samples == 1


def test_a_tag_that_a_file_of_another_name_would_hide_is_refused(client, service):
    (folder := service.recordings / "copied-in").mkdir()
    with Writer(folder / "drive.rec") as out:
        out.tag({"car": "7"})
    with pytest.raises(sensorloop.InvalidError, match=r"drive\.rec.*000000\.rec"):
        client.recordings.tag("copied-in", {"keep": ""})
