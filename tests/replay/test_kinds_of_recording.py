import secrets
from pathlib import Path

import pytest

import sensorloop
from sensorloop import Recording, Writer
from tests.processes import Up, eventually, run
from tests.replay.playing import MS, essence, played, sequences


def fill(out):
    out.channel("calibration", encoding="raw", latched=True).send(b"K", time_ns=0)
    camera = out.channel("camera", encoding="raw")
    for n in range(40):
        camera.send(bytes([n]) * 100_000, time_ns=n * 10 * MS)


def test_segments_play_as_one_recording_and_the_report_has_each_seal(cluster, write):
    with write(segment_bytes=1_200_000) as out:
        fill(out)
    recording = Recording(out.path)
    assert essence(played(cluster, out.path)) == essence(recording.samples())
    assert len(cluster.replays.get().report().seals) == len(recording.segments) > 2
    assert sequences(played(cluster, out.path, start_s=0.38)) == [0, 38, 39]


def test_a_cut_begins_with_its_latched_sample_and_counts_from_its_own_start(cluster, up, write):
    with write() as out:
        fill(out)
    cut = up.data / "cut.rec"
    assert run("cut", out.path, "-o", cut, "--start", 0.3, "--force").returncode == 0
    assert sequences(played(cluster, cut, end_s=0.02)) == [0, 30, 31]


def test_an_encrypted_recording_needs_the_services_own_key(cluster, write, tmp_path, monkeypatch):
    key = secrets.token_bytes(32)
    with write(key=key) as out:
        fill(out)
    with pytest.raises(sensorloop.Error, match="is encrypted; there is no key"):
        cluster.replays.start(out.path)
    monkeypatch.setenv("SENSORLOOP_KEY", key.hex())
    with Up(tmp_path) as keyed, sensorloop.connect(keyed.address) as loop:
        with Writer(keyed.data / "secret.rec", key=key, compress=True) as out:
            fill(out)
        assert essence(played(loop, out.path)) == essence(Recording(out.path).samples())


def test_a_replay_that_has_ended_or_was_refused_lets_go_of_its_file(cluster, up, write):
    with write() as out:
        fill(out)
    played(cluster, out.path, faults=[{"channel": "camera", "type": "freeze"}])
    cluster.replays.start(out.path, paused=True).stop()
    for fields in {"start_s": 9}, {"clock_channel": "camera"}:
        with pytest.raises(sensorloop.Error):
            cluster.replays.start(out.path, **fields)
    mappings = Path(f"/proc/{up.listed()['replay'].pid}/maps")
    eventually(lambda: out.path.name not in mappings.read_text())
