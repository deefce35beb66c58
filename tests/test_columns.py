import math
import struct

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_object_pb2 import MovingObject

import sensorloop
from sensorloop.columns import cut, table_type
from sensorloop.columns.reader import MAX_ROWS, Reader
from sensorloop.columns.writer import ABSENT, Writer

ROW = table_type("span id wheels kind outline", "x y z yaw")
FIELDS = {
    "id": "id.value",
    "wheels": "vehicle_attributes.number_wheels",
    "kind": "vehicle_classification",
    "outline": "base.base_polygon",
    **{axis: f"base.position.{axis}" for axis in "xyz"},
    "yaw": "base.orientation.yaw",
}
READER = Reader(GroundTruth, "moving_object", ROW, FIELDS, copied=("kind", "outline"))
WRITER = Writer(GroundTruth, "moving_object", ROW, {path: name for name, path in FIELDS.items()})


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


reals = st.floats()
points = st.fixed_dictionaries({"x": reals, "y": reals}, optional={"z": reals})
objects = some(
    id=some(value=st.integers(0, 2**64 - 1)),
    base=some(
        position=points,
        orientation=some(roll=reals, pitch=reals, yaw=reals),
        base_polygon=st.lists(some(x=reals, y=reals), max_size=9),
    ),
    vehicle_attributes=some(number_wheels=st.integers(0, 2**32 - 1)),
    vehicle_classification=some(has_trailer=st.booleans(), light_state=some(head_light=st.just(2))),
    model_reference=st.text(max_size=200),
)
messages = st.lists(objects, max_size=5).map(
    lambda items: GroundTruth(moving_object=items, proj_string="x", lane=[{}]).SerializeToString()
)


def assert_read_like_the_library(data):
    expected = GroundTruth.FromString(data)
    source, table = READER.read(data)
    assert len(table) == len(expected.moving_object)
    for row, item in zip(table, expected.moving_object, strict=True):
        place = item.base.position
        assert row[["x", "y", "z", "yaw"]].copy().item() == pytest.approx(
            (place.x, place.y, place.z, item.base.orientation.yaw), rel=0, abs=0, nan_ok=True
        )
        assert int(row["id"]) % 2**64 == item.id.value
        assert row["wheels"] == item.vehicle_attributes.number_wheels
        copies = MovingObject.FromString(cut(source, row["kind"]))
        copies.base.MergeFromString(cut(source, row["outline"]))
        (whole,) = GroundTruth.FromString(cut(source, row["span"])).moving_object
        for message in copies, whole, item:
            message.DiscardUnknownFields()
        assert whole.SerializeToString() == item.SerializeToString()
        assert copies.vehicle_classification == item.vehicle_classification
        assert str(copies.base.base_polygon) == str(item.base.base_polygon)


def field(number, content):
    size = len(content)
    assert size < 1 << 14
    return bytes([number << 3 | 2, size & 0x7F | 0x80, size >> 7]) + content


@given(messages)
def test_columns_hold_what_the_library_parses(data):
    assert_read_like_the_library(data)
    assert READER.read(data)[0] is data


@given(st.lists(st.lists(objects, max_size=3), max_size=3), st.sampled_from([b"", b"\x7b\x7c"]))
def test_fields_that_are_split_repeated_or_unknown_are_merged_as_the_library_does(items, group):
    parts = ([MovingObject(**part).SerializeToString() for part in item] for item in items)
    assert_read_like_the_library(b"".join(field(5, group.join(item)) for item in parts))


edits = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 2), st.binary(max_size=3)), max_size=3
)


@settings(max_examples=600)
@given(messages, edits)
def test_damaged_bytes_are_read_as_by_the_library_or_refused_as_by_it(data, edits):
    for place, removed, added in edits:
        place %= len(data) + 1
        data = data[:place] + added + data[place + removed :]
    try:
        GroundTruth.FromString(data)
    except DecodeError:
        # Damage within a field that is skipped goes unseen, but what is copied is sound.
        try:
            source, table = READER.read(data)
        except sensorloop.InvalidError:
            return
        GroundTruth.FromString(WRITER.write(table, source).tobytes())
    else:
        assert_read_like_the_library(data)


def test_every_cut_within_a_field_is_refused():
    item = {"id": {"value": 2**63}, "base": {"position": {"x": 1, "y": 2, "z": 3}}}
    data = GroundTruth(moving_object=[item]).SerializeToString()
    for size in range(1, len(data)):
        with pytest.raises(sensorloop.InvalidError, match=r"no osi3\.GroundTruth"):
            READER.read(data[:size])


def test_too_many_rows_are_refused():
    with pytest.raises(sensorloop.LimitError, match=str(MAX_ROWS)):
        READER.read(b"\x2a\0" * (MAX_ROWS + 1))


@given(st.lists(st.lists(points, max_size=3), max_size=4))
def test_nested_rows_know_their_parents(lines):
    reader = Reader(
        GroundTruth, "lane.classification.centerline", table_type("parent", "x"), {"x": "x"}
    )
    truth = GroundTruth(lane=[{"classification": {"centerline": line}} for line in lines])
    expected = [struct.pack("qd", n, p["x"]) for n, line in enumerate(lines) for p in line]
    assert reader.read(truth.SerializeToString())[1].tobytes() == b"".join(expected)


@given(messages)
def test_rows_are_written_as_the_library_writes_them(data):
    source, table = READER.read(data)
    table = table.copy()
    table["wheels"][::2] = ABSENT
    expected = GroundTruth()
    for row, item in zip(table, GroundTruth.FromString(data).moving_object, strict=True):
        out = MovingObject()
        for name, path in FIELDS.items():
            *parents, leaf = path.split(".")
            if name in ("kind", "outline") or math.isnan(row[name]):
                continue
            if row[name] != ABSENT or ROW[name] == np.float64:
                target = out
                for parent in parents:
                    target = getattr(target, parent)
                setattr(target, leaf, int(row[name]) % 2**64 if name == "id" else row[name].item())
        if item.HasField("vehicle_classification"):
            out.vehicle_classification.CopyFrom(item.vehicle_classification)
        for point in item.base.base_polygon:
            out.base.base_polygon.append(point)
        if out.ByteSize():
            expected.moving_object.append(out)
    assert WRITER.write(table, source).tobytes() == expected.SerializeToString()


def test_a_span_outside_its_source_is_never_followed():
    table = np.zeros(1, ROW)
    table["kind"] = 2 << 32 | 9
    with pytest.raises(ValueError, match="outside"):
        WRITER.write(table, b"12345678")
