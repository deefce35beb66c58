import json
import os
import struct

import pytest
import zstandard

import sensorloop
from sensorloop import Recording, Writer, WrongKeyError, load_key
from sensorloop.rec import codec
from sensorloop.rec.verify import verify
from tests.rec import spec_reader
from tests.rec.drives import KEY, MS, drive, everything, picture_number


def write(path, **options):
    with Writer(path, **options) as out:
        drive(out, lambda n: n % 8 or out.flush())
        out.mark("confidential", who="confidential")
        out.attach("plans", b"confidential" * 50)
    return path.read_bytes()


@pytest.mark.parametrize(("compress", "key"), [(True, None), (False, KEY), (True, KEY)])
def test_packed_files_give_the_same_samples_seek_and_follow_the_specification(path, compress, key):
    write(plain := path.with_name("plain.rec"))
    data = write(path, compress=compress, key=key)
    samples = everything(path, key)
    assert [s[:3] + s[4:] for s in samples] == [s[:3] + s[4:] for s in everything(plain)]
    assert picture_number(next(Recording(path, key).samples("camera", start_ns=27 * MS))) == 27
    blocks = list(spec_reader.blocks(data))
    by_the_book = [
        row[8]
        for block in blocks
        if block[2] == 1
        for row in spec_reader.samples_of(block[5], spec_reader.content_of(data, block, key))
    ]
    assert sorted(by_the_book) == sorted(sample[-1] for sample in samples)
    (mark,) = (spec_reader.content_of(data, block, key) for block in blocks if block[2] == 5)
    assert json.loads(mark)["details"] == {"who": "confidential"}
    assert any(block[3] & 1 for block in blocks) == compress


def test_what_does_not_shrink_is_stored_as_it_is(path):
    with Writer(path, compress=True) as out:
        sender = out.channel("a", encoding="raw")
        for n, payload in enumerate([os.urandom(100_000), bytes(100_000)]):
            sender.send(payload, time_ns=n)
    assert [b[3] for b in spec_reader.blocks(path.read_bytes()) if b[2] == 1] == [0, 1]


def test_no_content_shows_and_each_file_has_its_own_key(path):
    first, second = write(path, key=KEY), write(path.with_name("b.rec"), key=KEY)
    assert not [text for text in (b"confidential", b"reading", KEY) if text in first]
    assert first[104:136] != second[104:136]
    assert first[136:152] != second[136:152]


def test_a_wrong_key_and_a_missing_one_are_named_and_verifying_needs_none(path, monkeypatch):
    write(path, key=KEY)
    with pytest.raises(WrongKeyError, match="wrong key"):
        Recording(path, bytes(32))
    with pytest.raises(WrongKeyError, match=r"is encrypted; there is no key: set \$SENSORLOOP_KEY"):
        everything(path)
    assert [channel.count for channel in Recording(path).summary()] == [1, 40, 40]
    assert (verify(path).sealed, verify(path).samples) == (True, 81)
    monkeypatch.setenv("SENSORLOOP_KEY", "ff" * 32)
    with pytest.raises(WrongKeyError, match="wrong key"):
        everything(path)
    monkeypatch.setenv("SENSORLOOP_KEY", KEY.hex())
    assert len(everything(path)) == 81


@pytest.mark.parametrize("where", [3, 16, -80], ids=["flags", "payload", "time"])
def test_a_change_with_a_right_checksum_is_refused(path, where):
    data = bytearray(write(path, key=KEY))
    offset, *_, body = [block for block in spec_reader.blocks(bytes(data)) if block[2] == 1][-1]
    data[offset + (where if where > 0 else 16 + len(body) + where)] ^= 2
    path.write_bytes(spec_reader.with_checksum(data, offset))
    with pytest.raises(sensorloop.DamagedError, match=f"at byte {offset}"):
        everything(path, KEY)


def test_a_frame_that_declares_a_terabyte_allocates_nothing(path, monkeypatch):
    class Liar:
        def compress(self, _):
            return zstandard.FRAME_HEADER + b"\xe0" + struct.pack("<Q", 1 << 40) + b"\1\0\0"

    monkeypatch.setattr(codec.Packer, "_compressor", Liar())
    with Writer(path, compress=True) as out:
        out.channel("a", encoding="raw").send(bytes(100), time_ns=0)
    with pytest.raises(sensorloop.DamagedError, match=f"declares {1 << 40} bytes; the limit"):
        everything(path)


@pytest.mark.parametrize(
    "content",
    [
        KEY.hex().encode(),
        f"{KEY.hex().upper()}\r\n\r\n".encode("utf-8-sig"),
        f"  {KEY.hex(' ')}\n".encode(),
    ],
)
def test_a_key_file_as_people_save_it(tmp_path, monkeypatch, content):
    (tmp_path / "key").write_bytes(content)
    monkeypatch.setenv("SENSORLOOP_KEY_FILE", str(tmp_path / "key"))
    assert load_key() == KEY


@pytest.mark.parametrize(
    "content", [b"", b"hunter2", KEY.hex()[2:].encode(), KEY.hex().encode("utf-16")]
)
def test_what_is_no_key_is_refused_and_not_quoted(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(sensorloop.InvalidError, match="64 hex digits") as refusal:
        load_key(tmp_path / "key")
    assert not any(secret in str(refusal.value) for secret in ("hunter2", KEY.hex()[10:20]))


def test_a_key_in_the_place_of_its_files_name_is_not_quoted(monkeypatch):
    monkeypatch.setenv("SENSORLOOP_KEY_FILE", KEY.hex())
    with pytest.raises(sensorloop.InvalidError, match="a key, and not") as refusal:
        load_key()
    assert KEY.hex() not in str(refusal.value)


def test_a_keys_file_that_is_taken_for_a_recording_is_not_quoted(path):
    path.write_text(KEY.hex())
    with pytest.raises(sensorloop.InvalidError, match="not an ADAS-REC file") as refusal:
        Recording(path)
    assert KEY.hex()[:8] not in str(refusal.value)
