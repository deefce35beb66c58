"""What a stream makes of frames that are lost, damaged or unexpected."""

import tracemalloc

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from sensorloop import Channel, DecodeError, InvalidError, Recording, Writer
from sensorloop_cli.main import app
from sensorloop_preprocess.lens import load_lens
from tests.preprocess.pictures import CPU, static


def recorded(path, channel, payloads):
    with Writer(path) as writer:
        sender = writer.channel(channel)
        for time_ns, payload in enumerate(payloads):
            sender.send(payload, time_ns)
    with Recording(path) as recording:
        return [one._replace(payload=bytes(one.payload)) for one in recording.samples()]


def test_the_temporal_filter_starts_anew_after_a_frame_that_cannot_be_decoded(tmp_path):
    first, last = (cv2.imencode(".png", np.full((8, 8, 3), n, "u1"))[1].tobytes() for n in (0, 10))
    samples = recorded(tmp_path / "a.rec", Channel("front", "png"), [first, b"damaged", last])
    stream = CPU.stream({"temporal": {}})
    stream.feed(samples[0])
    with pytest.raises(DecodeError):
        stream.feed(samples[1])
    assert stream.feed(samples[2]).arrays["picture"].min() == 10


def test_a_set_of_exposures_that_a_jump_back_cuts_short_is_an_error(tmp_path):
    channel = Channel("front", "bgr8", width=8, height=8)
    samples = recorded(tmp_path / "a.rec", channel, [static(8, 8, 3)] * 3)
    stream = CPU.stream({"hdr": {"levels": 0}})
    stream.feed(samples[0])
    with pytest.raises(InvalidError, match="an exposure is missing"):
        stream.feed(samples[0])
    assert [stream.feed(sample) is None for sample in samples[1:]] == [True, False]


def test_frames_of_ever_new_sizes_leave_no_memory_behind():
    stream = CPU.stream({"pyramid": {"levels": 1}})
    tracemalloc.start()
    try:
        for width in range(600, 800, 2):
            stream.process(np.zeros((400, width, 3), np.uint8))
        assert tracemalloc.get_traced_memory()[0] < 3e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("file", "source"),
    [("masks/0.png", "masks"), ("Masks/0.png", "Masks/0.png"), ("a/0_seg.png", "a/0_seg.png")],
)
def test_the_command_tells_labels_by_their_name(tmp_path, monkeypatch, file, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).parent.mkdir()
    cv2.imwrite(file, static(20, 20, 3) & 128)
    (tmp_path / "chain.yaml").write_text("resize: {width: 13, height: 9}")
    arguments = ["preprocess", source, "-o", "out.png", "--config", "chain.yaml"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert set(cv2.imread("out.png").flat) == {0, 128}


def test_a_mean_in_levels_is_refused():
    with pytest.raises(InvalidError, match="divide by 255"):
        CPU.stream({"tensor": {"mean": [123.7, 116.3, 103.5]}})


def test_a_model_that_is_no_name_is_refused_before_its_aliases_are_spelled_out(tmp_path):
    path = tmp_path / "lens.yaml"
    path.write_text("K: &k [9, 0, 4, 0, 9, 4, 0, 0, 1]\nD: []\ndistortion_model: [*k, *k]")
    with pytest.raises(InvalidError, match="has to be a name"):
        load_lens(path)
