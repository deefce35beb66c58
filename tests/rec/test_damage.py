import contextlib
import struct

import google_crc32c
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.rec import blocks as structure
from sensorloop.rec.copied import Packing
from sensorloop.rec.crash import close_after_crash
from sensorloop.rec.describe import describe
from sensorloop.rec.recover import recover
from sensorloop.rec.seal import Sealer
from sensorloop.rec.verify import verify
from tests.rec import spec_reader
from tests.rec.drives import KEY

SENT = [(n, b"payload %d" % n * (n % 4)) for n in range(12)]


def written(path, **options):
    with pytest.MonkeyPatch.context() as patch, Writer(path, **options) as out:
        patch.setattr(structure, "INDEX_EVERY_BLOCKS", 3)
        senders = [out.channel(name, encoding="raw") for name in "ab"]
        for time_ns, payload in SENT:
            senders[time_ns % 2].send(payload, time_ns=time_ns)
            if time_ns == 6:
                out.mark("halfway")
                out.attach("file", b"content" * 9)
                out.tag({"a": "b"})
                out.flush()
    return path.read_bytes()


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return written(tmp_path_factory.mktemp("sound") / "sound.rec")


@pytest.fixture(scope="module", params=[None, KEY], ids=["compressed", "encrypted"])
def packed(request, tmp_path_factory):
    return written(tmp_path_factory.mktemp("packed") / "a.rec", compress=True, key=request.param)


@pytest.fixture
def stored(tmp_path):
    def store(data):
        path = tmp_path / "test.rec"
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return path

    return store


def read(path):
    return [(s.time_ns, bytes(s.payload)) for s in Recording(path, KEY).samples()]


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
    for use in read, verify, lambda path: describe(Recording(path)):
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


def test_one_damaged_copy_of_a_description_costs_nothing(sound, stored):
    for offset in (block[0] for block in spec_reader.blocks(sound) if block[2] in (2, 3)):
        data = bytearray(sound)
        data[offset + 17] ^= 1
        assert read(stored(data)) == SENT


def recovered(path):
    (out := path.with_name("out.rec")).unlink(missing_ok=True)
    report = recover(path, out, Packing(key=KEY))
    assert not verify(out).problems
    return report, read(out)


@settings(max_examples=120)
@given(st.data())
@pytest.mark.slow
def test_any_damage_gives_right_samples_or_our_errors_and_recover_a_sound_file(
    packed, stored, data
):
    places = st.sampled_from(offsets_to_try(packed))
    changed = bytearray(packed)
    for at, junk in data.draw(st.lists(st.tuples(places, st.binary(max_size=40)), max_size=3)):
        changed[at : at + len(junk)] = junk
    path = stored(changed[: data.draw(st.none() | places)])
    with contextlib.suppress(sensorloop.Error):
        assert set(read(path)) <= set(SENT)
        describe(Recording(path, KEY))
    with contextlib.suppress(sensorloop.InvalidError, sensorloop.DamagedError):
        assert path.read_bytes() == packed or verify(path).problems
    with contextlib.suppress(sensorloop.Error):
        report, samples = recovered(path)
        assert set(samples) <= set(SENT)
        lost = sum(loss.count for loss in report.lost if loss.what == "samples")
        assert not report.counted or len(samples) + lost == len(SENT)


@settings(max_examples=100)
@given(st.data())
@pytest.mark.slow
def test_malformed_packed_blocks_with_right_checksums_give_our_errors_only(packed, stored, data):
    blocks = [b for b in spec_reader.blocks(packed) if b[2] in (1, 5, 6, 7)]
    offset, *_, body = data.draw(st.sampled_from(blocks))
    changed = bytearray(packed)
    changed[offset + data.draw(st.sampled_from([2, 3, *range(16, 16 + len(body))]))] ^= data.draw(
        st.sampled_from([1, 2, 128, 255])
    )
    path = stored(spec_reader.with_checksum(changed, offset))
    for use in read, recovered, lambda path: describe(Recording(path, KEY)):
        with contextlib.suppress(sensorloop.Error):
            use(path)
    assert verify(path).problems


def test_a_flipped_bit_costs_recover_its_own_block_at_most_and_the_loss_is_counted(packed, stored):
    blocks = list(spec_reader.blocks(packed))
    header = [3, 8, 12, 28, 70, 110, 140, 509, 520]
    for offset, block in [(at, None) for at in header] + [(b[0] + 17, b) for b in blocks[:-1]]:
        data = bytearray(packed)
        data[offset] ^= 4
        report, samples = recovered(path := stored(data))
        (damage,) = report.damage
        assert damage.start <= offset < damage.end
        times = [row[1] for row in spec_reader.rows_of(block[5])] if block and block[2] == 1 else []
        assert samples == [sample for sample in SENT if sample[0] not in times]
        assert sum(loss.count for loss in report.lost if loss.channel) == len(times)
        assert sum(c.missed for c in Recording(path.with_name("out.rec")).summary()) == len(times)


def test_recover_finds_its_way_without_the_first_sector(sound, stored):
    report, samples = recovered(stored(bytes(4096) + sound[4096:]))
    assert (samples, report.counted) == (SENT[1:], False)


def seal(path):
    close_after_crash(path)
    sealer = Sealer()
    sealer.add(path).result()
    sealer.close()


def test_a_file_that_is_cut_anywhere_is_sealed_by_appending_and_says_so(packed, stored):
    unsealed = packed[:32] + bytes(32) + packed[64:]
    starts = [block[0] for block in spec_reader.blocks(packed)]
    for size in sorted({start + step for start in starts for step in (0, 21)} | {len(packed)}):
        path = stored(unsealed[:size])
        before = read(path)
        seal(path)
        report, data = verify(path), path.read_bytes()
        assert (report.sealed, report.crashed, report.problems) == (True, True, [])
        assert (read(path), data[64:size]) == (before, packed[64:size])
        assert spec_reader.seal_is_right(data)


def test_a_crash_while_a_file_is_being_closed_after_a_crash_is_no_worse(sound, stored):
    last = [block for block in spec_reader.blocks(sound) if block[2] == 1][-1]
    path = stored(sound[:32] + bytes(32) + sound[64 : last[0] + 30])
    before = read(path)
    close_after_crash(path)
    once = path.read_bytes()
    for size in range(len(once) - 4100, len(once) - 3000, 68):
        path = stored(once[:size])
        assert read(path) == before
        seal(path)
        assert (read(path), verify(path).problems) == (before, [])


def test_a_file_whose_writer_is_at_work_is_left_to_it(path):
    with Writer(path) as out:
        out.channel("a", encoding="raw").send(b"", time_ns=0)
        out.flush()
        with pytest.raises(sensorloop.ConflictError, match="being written"):
            close_after_crash(path)
    assert not verify(path).crashed
