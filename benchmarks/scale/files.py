"""Large pictures, and other people's files."""

import math
from typing import Any

import cv2

import sensorloop
from benchmarks.formats.libraries import FORMATS
from benchmarks.scale.bench import Bench
from benchmarks.soak.vehicle import CHAIN, Load
from sensorloop.job import parse
from sensorloop.v1 import encoder_pb2, encoder_pb2_grpc, preprocess_pb2, preprocess_pb2_grpc
from sensorloop.v1.sample_pb2 import SampleBatch

FRAMES = 10


def pictures(bench: Bench, kilopixels: int) -> None:
    """Of 2:1, and with sides that are no multiple of 16."""
    height = 2 * round(math.sqrt(kilopixels * 1000 / 2) / 2)
    camera = Load(cameras=1, width=2 * height, height=height).sensors["cam0"]
    frames = list(map(camera.payload, range(FRAMES)))
    batches = [SampleBatch(time_ns=[n], payload=f.tobytes()) for n, f in enumerate(frames)]

    def call(method: Any, request: Any, **first: Any) -> None:
        requests = [request(channel=camera.channel.to_proto(), **first)]
        assert len(list(method(iter(requests + [request(batch=b) for b in batches])))) == FRAMES

    encode = encoder_pb2_grpc.EncoderServiceStub(bench.dial("encoder")).Encode
    for profile in "scene", "labels":
        settings = parse({"profile": profile}, encoder_pb2.EncodeSettings(), "the settings")
        with bench.timing(f"Encode, {profile}"):
            call(encode, encoder_pb2.EncodeRequest, settings=settings)
    preprocess = preprocess_pb2_grpc.PreprocessServiceStub(bench.dial("preprocess")).Preprocess
    chain = parse(CHAIN, preprocess_pb2.PreprocessChain(), "the chain")
    for feature in "Preprocess, the first call", "Preprocess":
        with bench.timing(feature):
            call(preprocess, preprocess_pb2.PreprocessRequest, chain=chain)
    with bench.timing("Record"), bench.loop.recordings.writer("raw") as out:
        out.channel(camera.channel).send_many(frames, range(0, FRAMES * 10**8, 10**8))
    (bench.folder / "shots").mkdir()
    for number, frame in enumerate(frames):
        cv2.imwrite(str(bench.folder / f"shots/{number}.png"), frame)
    (bench.folder / "chain.yaml").write_text("{temporal: {}, white_balance: {}}")
    bench.command("encode", "shots", "-o", "encoded.rec")
    bench.command("preprocess", "shots", "-o", "clean.rec", "--config", "chain.yaml")
    bench.command("export", "raw", "-o", "raw.mp4")


def formats(bench: Bench, kilobytes: int) -> None:
    for name, (_, suffix, make, write, _, exported) in FORMATS.items():
        (folder := bench.folder / name).mkdir()
        load = make()
        load = load.of_bytes(kilobytes * max(1000, len(load.pool[0]) / 100))
        write(source := folder / f"in{suffix}", load)
        with bench.timing(f"import from {name}"):
            sensorloop.import_files(source, folder / "a.rec")
        if exported:
            with bench.timing(f"export to {name}"):
                report = sensorloop.export(folder / "a.rec", folder / f"out{suffix}")
            assert sum(report.channels.values()) == load.count
