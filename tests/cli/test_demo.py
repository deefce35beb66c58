import json

import cv2
import numpy as np
import pytest

import sensorloop
from sensorloop.rec.verify import verify
from sensorloop_cli.demo import command, stages
from tests.processes import failure, run
from tests.rec import spec_reader


def passed(*options):
    result = run("demo", "--json", *options)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert (report["identical"], report["label_iou"], len(report["channels"])) == (True, 1.0, 13)
    for channel in report["channels"].values():
        assert channel["published"] == channel["recorded"] == channel["replayed"] > 0
    return report


def test_the_demo_leaves_a_sound_recording_and_a_picture(tmp_path):
    report = passed("--seconds", 1, "--out", tmp_path)
    assert report["channels"]["rear/image/encoded"]["published"] == 20
    assert sorted(path.name for path in tmp_path.iterdir() if "default" not in path.name) == [
        "demo.png",
        "demo.rec",
    ]
    assert not verify(report["recording"]).problems
    assert cv2.imread(report["picture"]).std() > 20
    assert "--force" in failure("demo", "--out", tmp_path)


@pytest.mark.slow
def test_the_demo_runs_on_real_footage_and_a_real_trace(real_data, tmp_path):
    masks = real_data / "driving" / "comma10k" / "masks"
    report = passed(
        *("--seconds", 1, "--out", tmp_path, "--labels", masks),
        *("--osi", real_data / "osi" / "esmini_gt_swarm.osi.xz"),
        *("--video", real_data / "driving" / "highway.mp4"),
    )
    first = next(sensorloop.Recording(report["recording"]).samples("front/labels/encoded"))
    assert np.array_equal(first.array(), cv2.imread(str(masks / "0000.png")))


def test_one_flipped_byte_fails_the_demo(tmp_path, monkeypatch, capsys):
    replay = stages.run_replay

    def replay_a_forgery(loop, advance):
        """The checksum is made right, so only the demo's own comparison can notice."""
        (path,) = tmp_path.glob(".sensorloop-*/recordings/demo/*.rec")
        data = bytearray(path.read_bytes())
        offset = max(
            (b for b in spec_reader.blocks(bytes(data)) if b[2] == 1), key=lambda b: len(b[5])
        )[0]
        data[offset + 100] ^= 0xFF
        path.write_bytes(spec_reader.with_checksum(data, offset))
        return replay(loop, advance)

    monkeypatch.setattr(stages, "run_replay", replay_a_forgery)
    with pytest.raises(sensorloop.Error, match=r"differs from what was published: lidar$"):
        command.demo(command.Drive(seconds=0.3), tmp_path, force=False, as_json=True)
    assert json.loads(capsys.readouterr().out)["identical"] is False


def test_bad_input_is_one_line_and_leaves_nothing(tmp_path):
    (tmp_path / "text.txt").write_text("not a video, and not a trace")
    for option, path, message in (
        ("--video", "text.txt", "cannot be read as a video"),
        ("--video", "missing.mp4", "no such file"),
        ("--osi", "text.txt", "no OSI trace"),
        ("--labels", ".", "holds no pictures"),
    ):
        assert message in failure("demo", option, tmp_path / path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
