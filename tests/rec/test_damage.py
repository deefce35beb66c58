import contextlib
import struct
from pathlib import Path

import google_crc32c
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec import blocks as structure
from sensorloop.rec.verify import verify
from tests.rec import spec_reader

SENT = [(n, b"payload %d" % n * (n % 4)) for n in range(12)]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "sound.rec"
    with pytest.MonkeyPatch.context() as patch, Writer(path) as out:
        patch.setattr(structure, "INDEX_EVERY_BLOCKS", 3)
        senders = [out.channel(name, encoding="raw") for name in "ab"]
        for time_ns, payload in SENT:
            senders[time_ns % 2].send(payload, time_ns=time_ns)
            if time_ns == 6:
                out.flush()
    return path.read_bytes()


@pytest.fixture
def stored(tmp_path):
    def store(data):
        path = tmp_path / "test.rec"
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return path

    return store


def read(path):
    return [(s.time_ns, bytes(s.payload)) for s in Recording(path).samples()]


def offsets_to_try(data):
    """Every byte, but for most of each long run of zeros."""
    return [n for n in range(len(data)) if any(data[max(n - 8, 0) : n + 8]) or n % 509 == 0]


def test_every_prefix_opens_and_gives_each_complete_block(sound, stored):
    blocks = list(spec_reader.blocks(sound))
    ends = [block[0] for block in blocks[1:]] + [len(sound)]
    for size in offsets_to_try(sound)[1:]:
        complete = [b[5] for b, end in zip(blocks, ends, strict=True) if b[2] == 1 and end <= size]
        expected = sorted((r[1], r[8]) for body in complete for r in spec_reader.samples_of(body))
        path = stored(sound[:size])
        assert read(path) == expected
        assert verify(path).problems
    assert expected == SENT


def test_a_flipped_bit_is_always_located_and_never_read(sound, stored):
    for offset in offsets_to_try(sound):
        data = bytearray(sound)
        data[offset] ^= 1 << offset % 8
        path = stored(data)
        with contextlib.suppress(sensorloop.Error):
            assert read(path) == SENT
        if offset < 8:
            with pytest.raises(sensorloop.InvalidError, match="not an ADAS-REC file"):
                verify(path)
        else:
            (problem,) = verify(path).problems
            assert problem.start <= offset < problem.end


def test_damage_in_an_unclosed_file_is_not_taken_for_its_end(sound, stored):
    blocks = list(spec_reader.blocks(sound))
    last = [block for block in blocks if block[2] == 1][-1]
    after = next(b[0] for b in blocks if b[0] > last[0] and b[2] == 9)
    data = bytearray(sound[:after])
    data[last[0] + 20] ^= 1
    with pytest.raises(sensorloop.DamagedError, match=f"at byte {last[0]}"):
        read(stored(data))


def test_the_seal_catches_a_change_that_has_the_right_checksum(sound, stored):
    offset = next(b[0] for b in spec_reader.blocks(sound) if b"payload 5" in b[5])
    forged = spec_reader.with_checksum(sound.replace(b"payload 5", b"payload 6"), offset)
    report = verify(stored(forged))
    assert not report.sealed
    assert "seal" in report.problems[0].message


@settings(max_examples=400)
@given(st.data())
def test_malformed_blocks_with_right_checksums_give_our_errors_only(sound, stored, data):
    offset, *_, body = data.draw(
        st.sampled_from([b for b in spec_reader.blocks(sound) if b[2] != 11])
    )
    at = offset + data.draw(st.sampled_from([0, 1, 2, 3, *range(8, 16 + len(body))]))
    changed = bytearray(sound)
    changed[at] = data.draw(st.sampled_from([0, 1, 2, 9, 127, 128, 255]))
    path = stored(
        spec_reader.with_checksum(changed, offset)[: data.draw(st.sampled_from([None, -64]))]
    )
    for use in read, verify, lambda path: Recording(path).summary():
        with contextlib.suppress(sensorloop.Error):
            use(path)
    assert changed == sound or verify(path).problems


def test_blocks_of_a_later_version_are_skipped(sound, stored):
    padding = next(block[0] for block in spec_reader.blocks(sound) if block[2] == 11)
    changed = bytearray(sound)
    changed[padding + 2] = 200
    assert read(stored(spec_reader.with_checksum(changed, padding)[:-64])) == SENT


@pytest.mark.parametrize(
    ("at", "value", "message"), [(8, 3, "version 3"), (28, 8, "the features 0x8")]
)
def test_what_this_version_cannot_read_is_named(sound, stored, at, value, message):
    data = bytearray(sound)
    data[at], data[32:64] = value, bytes(32)
    data[508:512] = struct.pack("<I", google_crc32c.value(bytes(data[:508])))
    with pytest.raises(sensorloop.InvalidError, match=message):
        Recording(stored(data))


def test_what_is_no_recording_is_named(tmp_path, stored):
    with pytest.raises(sensorloop.NotFoundError, match="no such file"):
        Recording(tmp_path / "missing.rec")
    with pytest.raises(sensorloop.NotFoundError, match=r"holds no \.rec file"):
        Recording(tmp_path)
    for data, message in (b"", "is empty"), (b"\x89MCAP0\r\n" * 99, "not an ADAS-REC file"):
        with pytest.raises(sensorloop.InvalidError, match=message):
            Recording(stored(data))


def test_the_conformance_file_of_version_2_opens():
    path = Path(__file__).with_name("conformance") / "v2-plain.rec"
    assert verify(path).sealed
    assert not verify(path).problems
    with Recording(path) as rec:
        assert [
            (s.channel, s.sequence, s.time_ns, s.missed, s.array().tolist()) for s in rec.samples()
        ] == [
            ("camera", 0, 100, 0, [[1, 2], [3, 4]]),
            ("gnss", 7, 5_000_000_050, 0, [(48.5, 258)]),
            ("camera", 1, 200, 2, [[5, 6], [7, 8]]),
        ]
        assert rec.channels["camera"].calibration.intrinsics == (2, 2, 0.5, 0.5)


def test_one_damaged_copy_of_a_description_costs_nothing(sound, stored):
    for offset in (block[0] for block in spec_reader.blocks(sound) if block[2] in (2, 3)):
        data = bytearray(sound)
        data[offset + 17] ^= 1
        assert read(stored(data)) == SENT
