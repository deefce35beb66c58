from hypothesis import given
from hypothesis import strategies as st
from pynmeagps import NMEAMessage
from pyrtcm import crc2bytes
from pyubx2 import GET, UBXMessage

from sensorloop.formats.gnss import Splitter

MESSAGES = [
    ("nmea", NMEAMessage("GN", "GLL", GET, lat=48.1, lon=11.5).serialize()),
    ("ubx", UBXMessage("NAV", "NAV-PVT", GET, iTOW=0x24242424, year=2024).serialize()),
    ("ubx", UBXMessage("INF", "INF-NOTICE", GET, payload=b"$GPTXT,inside*00\r\n").serialize()),
    ("rtcm", (RTCM := b"\xd3\x00\x02\x4c\xe0") + crc2bytes(RTCM)),
]
NOISE = [
    b"\r\n",
    b"\xb5",
    b"\xb5\x62\x01\x07\x02\x00",
    b"$GPGGA,cut",
    b"\xd3\x00\x09",
    bytes(2000),
]


@given(st.lists(st.sampled_from(MESSAGES + NOISE)), st.integers(1, 300))
def test_messages_are_found_among_noise_however_the_stream_is_cut(parts, step):
    stream = b"".join(part[1] if part in MESSAGES else part + b"\0" for part in parts)
    splitter = Splitter()
    found = [m for at in range(0, len(stream), step) for m in splitter.feed(stream[at : at + step])]
    assert found + splitter.feed(b"", last=True) == [part for part in parts if part in MESSAGES]
    noise = b"".join(part + b"\0" for part in parts if part in NOISE)
    assert splitter.stray_bytes == len(noise.replace(b"\r\n", b""))


def test_comments_and_wrong_checksums_are_counted():
    sentence = MESSAGES[0][1]
    splitter = Splitter()
    stream = b"# like " + sentence + sentence.replace(b",N", b",S") + sentence.strip()
    assert splitter.feed(stream, last=True) == [("nmea", sentence.strip())]
    assert (splitter.comments, splitter.damaged) == (1, 1)
