import json
from collections import deque

import av
import cv2
import numpy as np
import pytest

import sensorloop
from sensorloop.formats.footage import Footage
from tests.encoder.pictures import COLOURS, is_scene, noise, scene
from tests.processes import failure, run


def done(*arguments):
    result = run(*arguments, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def pictures_in(path):
    return [sample.array() for sample in sensorloop.Recording(path).samples()]


@pytest.fixture
def folder(tmp_path):
    """Twelve pictures, whose names sort wrongly as text."""
    (tmp_path / "in").mkdir()
    for n in range(12):
        cv2.imwrite(str(tmp_path / "in" / f"frame{n}.{'PNG' if n % 2 else 'png'}"), scene(n))
    (tmp_path / "in" / "notes.txt").write_text("not a picture")
    (tmp_path / "in" / "._frame0.png").write_text("left by a file manager")
    return tmp_path / "in"


@pytest.mark.parametrize(
    "options",
    [[], ["--codec", "hevc"], ["--profile", "labels"], ["--profile", "labels", "--codec", "hevc"]],
)
def test_pictures_to_a_recording_to_an_mp4_and_back(folder, tmp_path, options):
    rec, mp4 = tmp_path / "a.rec", tmp_path / "a.mp4"
    assert done("encode", folder, "-o", rec, "--fps", 20, *options)["frames"] == 12
    assert done("export", rec, "-o", mp4)["samples"] == 12
    with av.open(mp4) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([n / 20 for n in range(12)])
    assert np.allclose(frames[-1].to_ndarray(format="bgr24")[150, 40::80], COLOURS, atol=6)
    read = list(Footage(mp4))
    assert [frame.time_ns for frame in read] == [n * 50_000_000 for n in range(12)]
    assert all(is_scene(frame.pixels, n) for n, frame in enumerate(read))


def test_labels_come_back_as_the_same_pictures(folder, tmp_path):
    done("encode", folder, "-o", tmp_path / "a.rec", "--profile", "labels")
    for out, pattern in ("deep/er", "deep/er/*.png"), ("shot.png", "shot-*.png"):
        done("export", tmp_path / "a.rec", "-o", tmp_path / out)
        files = sorted(tmp_path.glob(pattern))
        assert np.array_equal(
            [cv2.imread(str(file)) for file in files], [scene(n) for n in range(12)]
        )
    assert "--force" in failure("export", tmp_path / "a.rec", "-o", tmp_path / "shot.png")
    assert "--force" in failure("encode", folder, "-o", tmp_path / "a.rec")


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.slow
def test_depth_stays_exact_through_pictures_of_its_own_type(tmp_path, dtype):
    depth = (noise((9, 11), np.uint16) * (1 if dtype is np.uint16 else 0.001)).astype(dtype)
    cv2.imwrite(str(tmp_path / "d.tiff"), depth)
    done("encode", tmp_path / "d.tiff", "-o", tmp_path / "a.rec", "--profile", "depth")
    done("export", tmp_path / "a.rec", "-o", tmp_path / "out")
    done("encode", tmp_path / "out", "-o", tmp_path / "b.rec", "--profile", "depth")
    (picture,) = pictures_in(tmp_path / "b.rec")
    assert (picture.dtype, picture.tobytes()) == (dtype, depth.tobytes())
    assert "more than 8 bits" in failure("export", tmp_path / "a.rec", "-o", tmp_path / "d.mp4")


def test_an_odd_size_is_kept_in_the_recording_and_padded_in_an_mp4(tmp_path):
    cv2.imwrite(str(tmp_path / "odd.png"), scene(1, 321, 181))
    done("encode", tmp_path / "odd.png", "-o", tmp_path / "a.rec")
    done("export", tmp_path / "a.rec", "-o", tmp_path / "a.mp4")
    assert pictures_in(tmp_path / "a.rec")[0].shape == (181, 321, 3)
    assert is_scene(
        next(iter(Footage(tmp_path / "a.mp4"))).pixels[:181, :321], 1, width=321, height=181
    )


def test_export_skips_and_counts_what_a_gap_has_spoilt(folder, tmp_path):
    done("encode", folder, "-o", tmp_path / "a.rec", "--gop", 5)
    samples = list(sensorloop.Recording(tmp_path / "a.rec").samples())
    with sensorloop.Writer(tmp_path / "b.rec") as out:
        sender = out.channel(samples[0].info)
        for s in samples[:2] + samples[3:]:
            sender.send(s.payload, s.time_ns, flags=s.flags, missed=int(s.sequence == 3))
        out.channel("other", encoding="mono8", width=1, height=1).send(b"x", 0)
    for name in "b.mp4", "pictures":
        report = done("export", tmp_path / "b.rec", "-o", tmp_path / name, "--channel", "camera")
        assert (report["samples"], report["skipped"][0]["count"]) == (9, 2)
    frames = zip(Footage(tmp_path / "b.mp4"), [0, 1, *range(5, 12)], strict=True)
    assert all(is_scene(frame.pixels, n) for frame, n in frames)


def test_a_failure_half_way_is_one_line_and_leaves_nothing(folder, tmp_path):
    cv2.imwrite(str(folder / "frame7.PNG"), scene(7, width=300))
    assert "frame7.PNG is 300x180" in failure("encode", folder, "-o", tmp_path / "a.rec")
    (folder / "frame3.PNG").write_bytes((folder / "frame1.PNG").read_bytes()[:200])
    assert "frame3.PNG is damaged" in failure("encode", folder, "-o", tmp_path / "a.rec")
    assert "need a palette" in failure(
        "encode", folder, "-o", tmp_path / "a.rec", "--profile", "labels", "--lossy"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.slow
def test_real_footage_and_real_labels(real_data, tmp_path):
    video, masks = (
        real_data / "driving" / "highway.mp4",
        real_data / "driving" / "comma10k" / "masks",
    )
    assert done("encode", video, "-o", tmp_path / "v.rec")["frames"] == 221
    last = list(sensorloop.Recording(tmp_path / "v.rec").samples())[-1]
    with av.open(video) as container:
        (original,) = deque(container.decode(video=0), maxlen=1)
        assert last.time_ns / 1e9 == pytest.approx(
            220 / float(container.streams.video[0].average_rate), rel=1e-3
        )
    assert cv2.PSNR(last.array(), original.to_ndarray(format="bgr24")) > 35
    done("encode", masks, "-o", tmp_path / "m.rec", "--profile", "labels")
    assert np.array_equal(
        pictures_in(tmp_path / "m.rec"), [cv2.imread(str(p)) for p in sorted(masks.iterdir())]
    )


def test_a_recordings_scenes_are_encoded_and_all_else_stays_exact(tmp_path):
    rng, raw = np.random.default_rng(0), tmp_path / "raw.rec"
    scene = cv2.resize(rng.integers(0, 256, (4, 4, 3), np.uint8), (64, 48))
    size = {"width": 64, "height": 48}
    with sensorloop.Writer(raw) as out:
        senders = [
            (out.channel("front/image", encoding="bgr8", **size), scene),
            (out.channel("front/labels", encoding="bgr8", **size), scene),
            (out.channel("front/depth", encoding="mono32f", **size), rng.random((48, 64), "f4")),
            (out.channel("imu", encoding="raw", clock="gps"), b"reading"),
        ]
        out.channel("silent", encoding="raw")
        for n in range(6):
            for sender, payload in senders:
                sender.send(payload, time_ns=n * 10**7, exposure_ns=n, missed=2 * (n == 3))
        out.mark("cut-in")
        out.attach("notes.txt", b"dry")
    report = done("encode", raw, "-o", tmp_path / "small.rec", "--qp", 10)
    assert [each["encoding"] for each in report["channels"]] == ["h264", "zstd", "zstd"]
    before, after = map(sensorloop.Recording, (raw, tmp_path / "small.rec"))
    assert after.channels["front/image"].encoding == "h264"
    for part in "marks", "attachments", "offsets":
        assert getattr(after, part) == getattr(before, part)
    totals = ({t.channel.name: (t.count, t.missed) for t in r.summary()} for r in (before, after))
    assert next(totals) == next(totals)
    for old, new in zip(before.samples(), after.samples(), strict=True):
        assert (old[:5], old.missed) == (new[:5], new.missed)
        if old.channel == "front/image":
            assert cv2.PSNR(old.array(), new.array()) > 30
        else:
            assert np.array_equal(old.array(), new.array())
    assert done("verify", tmp_path / "small.rec")["ok"]
    assert "no plain pictures in imu" in failure(
        "encode", raw, "-o", tmp_path / "x.rec", "--channel", "imu"
    )
