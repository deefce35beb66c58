from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

import sensorloop
from sensorloop import InvalidError, Source
from sensorloop.formats.footage import Footage
from tests.encoder.pictures import is_scene, scene
from tests.formats.contents import cut, messages_in, samples_in, skipped


def write_video(path, codec, pixel_format="yuv420p", **options):
    with av.open(path, "w") as out:
        stream = out.add_stream(codec, Fraction(20), options)
        stream.codec_context.height, stream.codec_context.width = scene(0).shape[:2]
        stream.codec_context.pix_fmt = pixel_format
        for number in range(8):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(scene(number), "bgr24")))
        out.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "codec", "options", "kept"),
    [
        ("a.mp4", "libx264", {"bf": "0", "g": "3"}, True),
        ("a.ts", "libx264", {"bf": "0"}, True),
        ("a.h264", "libx264", {"bf": "0"}, True),
        ("a.mkv", "libx265", {"x265-params": "bframes=0:log-level=none"}, True),
        ("a.mp4", "libx264", {"bf": "3"}, False),
        ("a.avi", "mpeg4", {}, False),
        ("a.mkv", "ffv1", {"pixel_format": "bgr0"}, False),
    ],
)
def test_a_video_gives_exactly_its_pictures(tmp_path, imported, name, codec, options, kept):
    source = write_video(tmp_path / name, codec, **options)
    recording, report = imported(source)
    samples, frames = list(recording.samples("a")), list(Footage(source))
    assert (len(samples), not report.notes) == (8, kept)
    assert [s.time_ns for s in samples] == [frame.time_ns for frame in frames]
    for sample, frame in reversed(list(zip(samples, frames, strict=True))):
        assert np.array_equal(sample.array(), frame.pixels)


@pytest.mark.parametrize("name", ["a.h264", "a.avi"])
def test_b_frames_get_their_times_where_the_file_has_none(tmp_path, imported, name):
    samples = list(imported(write_video(tmp_path / name, "libx264", bf="3"))[0].samples())
    assert [sample.time_ns for sample in samples] == [n * 50_000_000 for n in range(8)]
    assert all(is_scene(sample.array(), n) for n, sample in enumerate(samples))


@pytest.mark.parametrize("pixel_format", ["gray", "gray16le"])
def test_grey_video_keeps_every_bit(tmp_path, imported, pixel_format):
    with av.open(source := write_video(tmp_path / "a.mkv", "ffv1", pixel_format)) as video:
        pictures = [frame.to_ndarray() for frame in video.decode()]
    assert np.array_equal([sample.array() for sample in imported(source)[0].samples()], pictures)


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"bf": "0", "g": "3"}),
        ("libx265", {"x265-params": "bframes=0:keyint=3:log-level=none"}),
    ],
)
def test_video_comes_back_from_mcap_as_the_camera_that_it_was(tmp_path, imported, codec, options):
    recording, _ = imported(write_video(tmp_path / "a.mkv", codec, **options))
    sensorloop.export(recording, tmp_path / "a.mcap")
    back, _ = imported(tmp_path / "a.mcap")
    assert (back.channels, samples_in(back)) == (recording.channels, samples_in(recording))
    assert [s.flags for s in back.samples()] == [s.flags for s in recording.samples()]
    assert is_scene(list(back.samples())[-1].array(), 7)
    sensorloop.export(back, tmp_path / "b.mcap")
    assert messages_in(tmp_path / "b.mcap") == messages_in(tmp_path / "a.mcap")


def test_a_video_that_is_cut_off_gives_its_start_or_says_why_not(tmp_path, imported):
    source = write_video(tmp_path / "a.mkv", "libx264", bf="0", g="1")
    recording, report = imported(cut(source, source.stat().st_size * 2 // 3))
    assert 0 < report.samples < 8
    assert all(is_scene(s.array(), n) for n, s in enumerate(recording.samples()))
    with pytest.raises(InvalidError, match="cannot be read as a video"):
        imported(cut(write_video(tmp_path / "a.mp4", "libx264"), 2000))


def test_pictures_are_taken_in_natural_order_and_as_they_are(tmp_path, imported):
    for folder, suffix in ("left", "JPG"), ("right", "bmp"):
        (tmp_path / "in" / folder).mkdir(parents=True)
        for number in 1, 2, 10:
            cv2.imwrite(str(tmp_path / "in" / folder / f"f{number}.{suffix}"), scene(number))
    jpeg = (tmp_path / "in/left/f10.JPG").read_bytes()
    (tmp_path / "in/left/f11.jpg").write_bytes(jpeg[:-100])
    (tmp_path / "in/notes.md").write_text("sunny")
    recording, report = imported(Source(tmp_path / "in", rate_hz=10))
    assert (report.channels, sum(skipped(report).values())) == ({"left": 3, "right": 3}, 2)
    left, right = (list(recording.samples(name))[2] for name in ("left", "right"))
    assert (left.time_ns, bytes(left.payload), left.info.width) == (200_000_000, jpeg, 320)
    assert np.array_equal(right.array(), scene(10))


def test_bayer_files_take_their_layout_from_a_name_or_an_option(tmp_path, imported):
    mosaic = np.arange(32, dtype="<u2").reshape(4, 8)
    for folder in "cam_8x4_GBRG12", "plain":
        (tmp_path / folder).mkdir()
        mosaic.tofile(tmp_path / folder / "0.RAW")
    with pytest.raises(InvalidError, match="--raw-layout"):
        imported(tmp_path / "plain")
    with pytest.raises(InvalidError, match="has not the size"):
        imported(Source(tmp_path / "plain", raw_layout="8x6 rggb"))
    for source in (
        tmp_path / "cam_8x4_GBRG12",
        Source(tmp_path / "plain", raw_layout="8x4,gbrg,12bit"),
    ):
        (sample,) = imported(source)[0].samples()
        assert (sample.info.encoding, sample.info.bit_depth) == ("bayer_gbrg16", 12)
        assert np.array_equal(sample.array(), mosaic)


def test_a_mosaic_repeats_and_drops_frames_to_keep_one_tick(tmp_path):
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        for name, times_ms in ("fast", range(0, 500, 50)), ("late", [210, 390]):
            camera = out.channel(
                name, encoding="mono8", width=32, height=16 * (1 + (name == "fast"))
            )
            for number, ms in enumerate(times_ms):
                camera.send(bytes([20 + 20 * number]) * camera.channel.sample_bytes, ms * 10**6)
    report = sensorloop.export(tmp_path / "a.rec", tmp_path / "a.mp4", rate_hz=10)
    frames = list(Footage(tmp_path / "a.mp4"))
    assert [frame.time_ns for frame in frames] == [n * 10**8 for n in range(6)]
    shown = [(frame.pixels[16, [16, 48], 0] / 20).round().tolist() for frame in frames]
    assert shown == [[1, 0], [3, 0], [5, 1], [7, 1], [9, 2], [10, 2]]
    assert skipped(report) == {"frames between two ticks": 4}
    assert "at 20 Hz" in sensorloop.export(tmp_path / "a.rec", tmp_path / "b.mp4").notes[0]


def test_a_mosaic_does_not_fill_fifty_years(tmp_path):
    with sensorloop.Writer(tmp_path / "a.rec") as out:
        for name, time_ns in ("unset", 0), ("set", 1_700_000_000 * 10**9):
            out.channel(name, encoding="mono16", width=2, height=2).send(bytes(8), time_ns)
    sensorloop.export(tmp_path / "a.rec", tmp_path / "a.mp4", rate_hz=1)
    assert len(list(Footage(tmp_path / "a.mp4"))) == 11
