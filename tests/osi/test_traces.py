import gzip
import lzma

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from hypothesis import given
from hypothesis import strategies as st
from mcap.reader import make_reader
from mcap.writer import IndexType, Writer
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_sensorview_pb2 import SensorView
from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3trace.osi_trace import OSITrace

import sensorloop
from sensorloop.formats.osi_messages import TRUTHS, schema_of
from sensorloop.formats.osi_trace import open_trace, read_ground_truth, traces_in, write_trace
from sensorloop_sim.highway import Highway
from tests.osi.worlds import HOST, car, drive, frame, sense, trace

FRAMES = drive(car(1, 20), count=3)


def written(path, messages, channel="truth"):
    with write_trace(path) as write:
        for message in messages:
            write(channel, type(message), message.SerializeToString())
    return path


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
def test_traces_are_read_by_their_content_and_a_cut_is_an_error(tmp_path, pack):
    path = tmp_path / "wrongly_sd_named.osi"
    for messages in FRAMES, [SensorView(global_ground_truth=truth) for truth in FRAMES]:
        path.write_bytes(pack(trace(messages)))
        assert list(read_ground_truth(path)) == FRAMES
        path.write_bytes(pack(trace(messages))[:-3])
        with pytest.raises(sensorloop.InvalidError, match="cut off"):
            list(read_ground_truth(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (trace([sense(frame(HOST, car(1, 9)))]), "holds SensorData, not GroundTruth or"),
        (trace([sense(frame(HOST))]), "holds SensorData"),
        (trace([Highway(0).update()]), "holds TrafficUpdate"),
        (trace([TrafficCommand(action=[{"speed_action": {"duration": 1}}])]), "TrafficCommand"),
        (b"", "empty"),
        (bytes(64), "no OSI trace"),
        (b"text " * 9, "no OSI trace"),
    ],
    ids=range(7),
)
def test_a_file_of_another_type_is_never_read_as_empty(tmp_path, content, message):
    (tmp_path / "t.osi").write_bytes(content)
    with pytest.raises(sensorloop.InvalidError, match=message):
        open_trace(tmp_path / "t.osi", TRUTHS)


@pytest.mark.parametrize("name", ["t.osi", "t.osi.xz", "t.mcap"])
def test_osi_python_reads_what_is_written(tmp_path, name):
    reader = OSITrace(str(written(tmp_path / name, FRAMES)), "GroundTruth")
    assert list(reader) == FRAMES
    reader.close()


def test_gzip_is_written_the_same_each_time(tmp_path):
    first, second = (written(tmp_path / f"{n}.osi.gz", FRAMES).read_bytes() for n in "ab")
    assert (gzip.decompress(first), second) == (trace(FRAMES), first)


def test_mcap_has_what_the_standard_asks_for(tmp_path):
    with written(tmp_path / "t.mcap", FRAMES).open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        (metadata,) = reader.iter_metadata()
        assert reader.get_summary().chunk_indexes
        schema, channel, message = list(reader.iter_messages())[2]
    assert metadata.name == "net.asam.osi.trace"
    limits = {f"{end}_{of}_version" for end in ("min", "max") for of in ("osi", "protobuf")}
    assert metadata.metadata.keys() == {"version", *limits}
    assert channel.metadata["net.asam.osi.trace.channel.osi_version"] == "3.8.0"
    assert (schema.name, message.log_time, message.publish_time) == (
        "osi3.GroundTruth",
        10**8,
        10**8,
    )
    assert FileDescriptorSet.FromString(schema.data).file[-1].name.endswith("osi_groundtruth.proto")


def test_mcap_with_no_metadata_index_or_summary_is_read_and_several_channels_are_listed(tmp_path):
    bare = {"repeat_channels": False, "repeat_schemas": False, "use_statistics": False}
    with (tmp_path / "t.mcap").open("wb") as file:
        writer = Writer(file, use_chunking=False, index_types=IndexType.NONE, **bare)
        writer.start()
        schema = writer.register_schema(*schema_of(GroundTruth))
        writer.register_channel("log", "json", 0)
        for topic, truth in zip("ab", FRAMES, strict=False):
            channel = writer.register_channel(topic, "protobuf", schema)
            writer.add_message(channel, 0, truth.SerializeToString(), 0)
        writer.finish()
    assert list(open_trace(tmp_path / "t.mcap", TRUTHS, "b").messages()) == [FRAMES[1]]
    with pytest.raises(sensorloop.InvalidError, match=r"set --channel to one of: a, b$"):
        open_trace(tmp_path / "t.mcap", TRUTHS)


@pytest.fixture(scope="module", params=["t.mcap", "t.osi.xz"])
def guarded(request, tmp_path_factory):
    """Formats with checksums."""
    return written(tmp_path_factory.mktemp("trace") / request.param, FRAMES)


@given(share=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_damage_gives_an_error_or_the_right_frames(guarded, share, cut):
    content, path = bytearray(guarded.read_bytes()), guarded.with_name("damaged")
    place = int(share * len(content))
    content[place] ^= 0x41
    path.write_bytes(content[:place] if cut else content)
    try:
        frames = list(read_ground_truth(path))
    except sensorloop.InvalidError:
        return
    assert (frames, cut) == (FRAMES, False)


def test_real_traces_are_told_apart(real_data):
    found = {
        path.name: [each.type for each in traces_in(path)]
        for path in (real_data / "osi").iterdir()
        if "datagrams" not in path.name
    }
    assert found.pop("pmsf_multi_sv_sd_lanes.mcap") == [SensorView, SensorData]
    assert found == {name: [GroundTruth if "_gt_" in name else SensorView] for name in found}
    with pytest.raises(sensorloop.InvalidError, match="no OSI trace"):
        traces_in(real_data / "osi/esmini_udp_cut-in.datagrams.xz")
