import cantools
import numpy as np
import pytest
from google.protobuf.struct_pb2 import Struct
from hypothesis import given
from hypothesis import strategies as st
from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop import Channel, DecodeError, Error, Recording, Schema, Writer, layouts
from sensorloop.formats.gnss import Splitter, gnss_channel
from sensorloop.formats.osi_messages import osi_channel, schema_of
from sensorloop.messages.plain import plain
from sensorloop.messages.tables import tables
from tests.messages.bags import batch_of, samples_of

HEAD = 'VERSION ""\nBU_: ECU\n'
DBC = """BO_ 256 MOTION: 8 ECU
 SG_ SPEED : 7|12@0+ (0.5,0) [0|0] "km/h" ECU
 SG_ LATE : 56|8@1- (1,0) [0|0] "" ECU
BO_ 2147483904 PAGES: 8 ECU
 SG_ PAGE M : 0|8@1+ (1,0) [0|0] "" ECU
 SG_ FRONT m1 : 8|8@1+ (1,0) [0|0] "" ECU
 SG_ REAR m2 : 8|32@1- (1,0) [0|0] "" ECU
SIG_VALTYPE_ 2147483904 REAR : 1;
"""


def frames_of(*frames, dtype=layouts.CAN):
    width = dtype["data"].shape[0]
    rows = [(n, len(data), flags, list(data.ljust(width, b"\0"))) for n, flags, data in frames]
    return np.array(rows, dtype)


def signals_in(values):
    return {name: value for name, value in values.items() if "." in name}


def by_sample(batch, names=None):
    """The tables, turned back into each sample's values."""
    rows = [{} for _ in batch.rows]
    for table in tables(batch, names):
        for name, column in table.columns.items():
            for index, value in zip(table.samples, column, strict=True):
                if value is not np.ma.masked:
                    rows[index][name] = plain(value)
    return rows


@given(
    st.integers(0, 440), st.integers(1, 64), st.booleans(), st.booleans(),
    st.sampled_from(["1,0", "3,-40", "0.25,-1.5"]), st.binary(min_size=64, max_size=64),
)  # fmt: skip
def test_any_signal_has_the_value_that_cantools_gives(start, bits, intel, signed, scale, data):
    place = f"{start}|{bits}@{intel:d}{'+-'[signed]}"
    text = f'{HEAD}BO_ 1 M: 64 ECU\n SG_ S : {place} ({scale}) [0|0] "" ECU\n'
    expected = pytest.approx(cantools.database.load_string(text).decode_message(1, data)["S"])
    channel = Channel(
        "can", "struct", dtype=layouts.CAN_FD, schema=Schema("", "dbc", text.encode())
    )
    payloads = [frames_of((1, 0, data), dtype=layouts.CAN_FD).tobytes()]
    assert samples_of(channel, payloads)[0].values()["M.S"] == expected
    assert by_sample(batch_of(channel, payloads), ["M.S"]) == [{"M.S": expected}]


@pytest.mark.parametrize("padding", [0, 300_000], ids=["small", "large"])
def test_an_attached_dbc_names_the_signals_that_a_frame_really_holds(tmp_path, padding):
    extended, remote = layouts.CanFlag.EXTENDED, layouts.CanFlag.REMOTE
    frames = frames_of(
        (256, 0, b"\x12\x30\0\0\0\0\0\xff"),
        (256, 0, b"\x00\x20"),
        (256, extended, b"\1\7\0\0\0"),
        (256, extended, b"\2" + np.float32(1.5).tobytes()),
        (256, extended, b"\3\7\0\0\0"),
        (256, remote, bytes(8)),
        (257, 0, bytes(8)),
    )
    with Writer(tmp_path / "car.rec") as out:
        out.attach(
            "Car.DBC", (HEAD + DBC + "\n" * padding).replace("\n", "\r\n").encode("utf-8-sig")
        )
        out.attach("body.dbc", (HEAD + DBC).replace("MOTION", "DOORS").encode())
        out.channel("car/drive", encoding="struct", dtype=layouts.CAN).send_many(frames, range(7))
        out.channel("car/body", encoding="struct", dtype=layouts.CAN).send(frames[:2], 9)
    expected = [
        {"MOTION.SPEED": 0x123 / 2, "MOTION.LATE": -1},
        {"MOTION.SPEED": 1},
        {"PAGES.PAGE": 1, "PAGES.FRONT": 7},
        {"PAGES.PAGE": 2, "PAGES.REAR": 1.5},
        {"PAGES.PAGE": 3},
        {},
        {},
    ]
    with Recording(tmp_path / "car.rec") as recording:
        *samples, body = recording.samples()
    assert [signals_in(sample.values()) for sample in samples] == expected
    batch = batch_of(samples[0].info, [sample.payload for sample in samples])
    assert by_sample(batch) == [plain(sample.values()) for sample in samples]
    assert by_sample(batch, ["PAGES.FRONT"]) == [{}, {}, {"PAGES.FRONT": 7}, {}, {}, {}, {}]
    assert (body.values()["DOORS.SPEED"], body.values()["id"].tolist()) == (1, [256, 256])


def test_a_file_that_is_no_dbc_spoils_only_the_signals(tmp_path):
    with Writer(tmp_path / "car.rec") as out:
        out.attach("car.dbc", b"<xml/>")
        out.channel("can", encoding="struct", dtype=layouts.CAN).send(frames_of((1, 0, b"")), 0)
    (sample,) = Recording(tmp_path / "car.rec").samples()
    assert sample.array()["id"] == 1
    with pytest.raises(Error, match=r"car\.dbc is no DBC"):
        sample.values()


def test_the_wheels_of_a_real_car_turn_at_its_published_speed(real_data):
    def load(name):
        return np.load(real_data / f"comma2k19_rav4/CAN/{name}.npy")

    frames = np.zeros(len(load("raw_can/t")), layouts.CAN)
    frames["id"], frames["length"] = load("raw_can/address"), 8
    frames["data"] = load("raw_can/data").view(np.uint8).reshape(-1, 8)
    schema = Schema("car", "dbc", (real_data / "can/dbc/_toyota_2017.dbc").read_bytes())
    channel = Channel("can", "struct", dtype=layouts.CAN, schema=schema)
    found = tables(batch_of(channel, frames.view("V14").tolist()))
    assert sum(len(table.samples) for table in found if table.name) == 40018
    (wheels,) = (table for table in found if table.name == "WHEEL_SPEEDS")
    speed = np.mean(
        [wheels.columns[f"WHEEL_SPEEDS.WHEEL_SPEED_{w}"] for w in ("FL", "FR", "RL", "RR")], 0
    )
    published = np.interp(
        load("raw_can/t")[wheels.samples], load("speed/t"), load("speed/value")[:, 0]
    )
    assert np.abs(speed / 3.6 - published).mean() < 0.05


def test_a_struct_has_a_row_for_each_record():
    readings = np.array([((1, 2, 3), (4, 5, 6))] * 3, layouts.IMU)
    channel = Channel("imu", "struct", dtype=layouts.IMU)
    (table,) = tables(
        batch_of(channel, [readings[:2].tobytes(), b"", readings[2:].tobytes()]), ["gyro"]
    )
    assert table.samples.tolist() == [0, 0, 2]
    assert plain(table.flat()) == {"gyro[0]": [4] * 3, "gyro[1]": [5] * 3, "gyro[2]": [6] * 3}


def test_protobuf_is_read_by_the_descriptors_of_its_channel():
    truth = GroundTruth(host_vehicle_id={"value": 2**64 - 1}, moving_object=[{"id": {"value": 3}}])
    payloads = [
        truth.SerializeToString(),
        GroundTruth(timestamp={"seconds": 4}).SerializeToString(),
    ]
    channel = osi_channel("truth", GroundTruth)
    assert samples_of(channel, payloads)[0].message() == truth
    first, second = by_sample(batch_of(channel, payloads))
    assert (first["host_vehicle_id.value"], first["moving_object"][0]["id.value"]) == (2**64 - 1, 3)
    assert ("timestamp.seconds" in first, second["timestamp.seconds"]) == (False, 4)
    own = Channel("own", "protobuf", schema=schema_of(Struct))
    good, bad = samples_of(
        own, [Struct(fields={"a": {"bool_value": True}}).SerializeToString(), b"\n"]
    )
    assert good.values() == {"fields": {"a": {"bool_value": True}}}
    with pytest.raises(DecodeError, match=r"own: the payload is no google\.protobuf\.Struct"):
        bad.message()


@pytest.mark.parametrize(
    ("fields", "payload", "cause"),
    [
        ({"encoding": "protobuf"}, b"", "no schema"),
        (
            {"encoding": "protobuf", "schema": Schema("a.B", "protobuf", b"\xff")},
            b"",
            "do not define",
        ),
        ({"encoding": "protobuf", "schema": Schema("a.B")}, b"", "do not define a.B"),
        ({"encoding": "json"}, b"{", "no JSON"),
        ({"encoding": "json"}, b"[" * 100_000, "no JSON"),
        ({"encoding": "raw"}, b"", "holds raw, not messages"),
        ({"encoding": "raw", "metadata": {"protocol": "ubx"}}, b"\xb5b", "no UBX"),
    ],
    ids=range(7),
)
def test_what_is_no_message_is_refused_with_the_cause(fields, payload, cause):
    with pytest.raises(DecodeError, match=f"odd.*{cause}"):
        samples_of(Channel("odd", **fields), [payload])[0].message()


def test_a_list_that_repeats_or_changes_has_each_samples_own_values():
    places = [[1.0], [1.0], [1.0], [0.0], [-0.0], [], [1.0], [1.0, 2.0], [1.0, 2.0]]
    truths = [
        GroundTruth(moving_object=[{"base": {"position": {"x": x}}} for x in xs]) for xs in places
    ]
    batch = batch_of(osi_channel("truth", GroundTruth), [t.SerializeToString() for t in truths])
    found = [[o["base.position.x"] for o in row["moving_object"]] for row in by_sample(batch)]
    assert repr(found) == repr(places)


def test_json_has_the_columns_of_all_its_samples():
    payloads = [b'{"a": {"b": 1}, "c": "=x"}', b'{"a": {"b": 2.5}, "d": [1]}', b"7"]
    expected = [{"a.b": 1, "c": "=x"}, {"a.b": 2.5, "d": [1]}, {"value": 7}]
    assert by_sample(batch_of(Channel("log", "json"), payloads)) == expected


@pytest.mark.parametrize(
    ("file", "protocol", "kind"),
    [
        ("ubx/pygpsdata-MIXED.log", "ubx", "NAV-PVT"),
        ("nmea/ublox-neo-m9n-nmea.log", "nmea", "GNRMC"),
    ],
)
def test_a_receiver_s_messages_have_a_table_for_each_type(real_data, file, protocol, kind):
    messages = Splitter().feed((real_data / "gnss" / file).read_bytes(), last=True)
    payloads = [message.data for message in messages if message.protocol == protocol]
    found = tables(batch_of(gnss_channel("gnss", protocol), payloads))
    (fixes,) = (table for table in found if table.name == kind)
    assert len(fixes.samples) == {"NAV-PVT": 39, "GNRMC": 61}[kind]
    assert np.ptp(fixes.columns[f"{kind}.lat"]) < 0.01 < abs(fixes.columns[f"{kind}.lat"][0])


def values_by(dbc):
    schema = Schema("car.dbc", "dbc", (HEAD + dbc).encode())
    channel = Channel("can", "struct", dtype=layouts.CAN, schema=schema)
    return samples_of(channel, [frames_of((256, 0, b"\1" * 8)).tobytes()])[0].values()


@pytest.mark.parametrize(
    ("dbc", "cause"),
    [
        (DBC.replace("MOTION: 8", "MOTION: 400000000"), "MOTION has more than 4096 bytes"),
        (DBC.replace("56|8", "56|4000000000"), "LATE lies outside"),
        (DBC.replace("56|8", "-8|8"), "LATE lies outside"),
        (DBC + "SG_MUL_VAL_ 2147483904 FRONT PAGE 1-1, 3-4000000000;\n", "131072 pages"),
    ],
)
def test_a_dbc_with_numbers_beyond_reason_is_refused_at_once(dbc, cause):
    with pytest.raises(Error, match=cause):
        values_by(dbc)


def test_a_factor_beyond_any_float_gives_infinity():
    assert values_by(DBC.replace("(0.5,0)", f"({10**400},0.5)"))["MOTION.SPEED"] == np.inf


@pytest.mark.parametrize(
    ("payload", "cause"),
    [(b"[" * 900 + b"]" * 900, "256 deep"), (b'{"%s": {"a": 1}}' % (b"k" * 600), "512 characters")],
    ids=["deep", "long"],
)
def test_json_beyond_the_limits_has_no_named_values(payload, cause):
    (sample,) = samples_of(Channel("log", "json"), [payload])
    with pytest.raises(DecodeError, match=cause):
        plain(sample.values())
