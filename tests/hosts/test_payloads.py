"""Payloads beside messages, against protobuf's own reading of the same bytes."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from sensorloop.bus.payloads import parsed, serialized
from sensorloop.sender import LARGE_BYTES
from sensorloop.v1.bus_pb2 import PublishRequest

sizes = st.lists(
    st.sampled_from([0, 1, 127, 128, LARGE_BYTES - 1, LARGE_BYTES, 1 << 21]), max_size=4
)


def request(lengths):
    batches = [
        {"stream": n, "time_ns": [n], "payload": bytes([n]) * size}
        for n, size in enumerate(lengths)
    ]
    return PublishRequest(batches=batches, released=[1, 300], lockstep=True)


def whole(data):
    message, payloads = parsed(PublishRequest, data)
    for index, payload in payloads.items():
        message.batches[index].payload = bytes(payload)
    return message


@given(sizes)
def test_both_ways_it_is_plain_protobuf(lengths):
    expected, bare = request(lengths), request([0] * len(lengths))
    beside = {n: memoryview(batch.payload) for n, batch in enumerate(expected.batches)}
    data = serialized(bare, beside)
    assert PublishRequest.FromString(data) == whole(data) == expected
    assert whole(expected.SerializeToString()) == expected
    spared = [n for n, size in enumerate(lengths) if size >= LARGE_BYTES]
    assert list(parsed(PublishRequest, data)[1]) == spared


@given(st.integers(0, 24), st.integers(0, 255), st.integers(0, 9))
def test_damaged_bytes_give_what_protobuf_makes_of_them(place, byte, cut):
    data = bytearray(request([LARGE_BYTES, 5]).SerializeToString())
    data[place] = byte
    data = bytes(data[: len(data) - cut])
    try:
        expected = PublishRequest.FromString(data)
    except DecodeError:
        with pytest.raises(DecodeError):
            whole(data)
    else:
        assert whole(data) == expected
