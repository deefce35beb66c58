"""Writes the conformance files that are not there yet. One that is there must never change.

python -m tests.rec.conformance.make
"""

import tempfile
from pathlib import Path

from sensorloop import Flag, Writer
from sensorloop.rec.crash import close_after_crash
from sensorloop.rec.seal import Sealer
from tests.rec.drives import KEY

HERE = Path(__file__).parent
HOST_NS = 1_800_000_000 * 10**9


def write(path, **options):
    with Writer(path, flush_seconds=1, **options) as out:
        calibration = out.channel("calibration", encoding="json", latched=True)
        video = out.channel("video", encoding="h264", width=16, height=16)
        can = out.channel("can", encoding="struct", dtype=[("id", "u2")], byte_order="big")
        out.relate_clock("internal", time_ns=0, host_ns=HOST_NS)
        out.tag({"car": "7"})
        out.attach("car.dbc", b"BO_ 258 SPEED\n" * 9, "text/plain")
        calibration.send(b'{"fx":2}', time_ns=0)
        video.send(b"key" * 40, time_ns=10, flags=Flag.KEYFRAME, exposure_ns=3)
        can.send_many([b"\1\2"] * 2, times_ns=[15, 12], sequences=[5, 6])
        if "segment_seconds" in options:
            out.rotate()
        out.mark("brake", host_time_ns=HOST_NS + 18, g=0.5)
        video.send(b"delta", time_ns=20)
        can.send(b"\1\3", time_ns=25, missed=2)
        out.flush()
        return path.is_file() and path.read_bytes()


def cut_off(path):
    with tempfile.TemporaryDirectory() as scratch:
        path.write_bytes(write(Path(scratch, "whole.rec"), seal=False)[:-100])


def crashed(path):
    cut_off(path)
    close_after_crash(path)
    Sealer().add(path).result()


FILES = {
    "v2-annotated.rec": write,
    "v2-compressed.rec": lambda path: write(path, compress=True),
    "v2-encrypted.rec": lambda path: write(path, compress=True, key=KEY),
    "v2-segments": lambda path: write(path, segment_seconds=60),
    "v2-cut-off.rec": cut_off,
    "v2-crashed.rec": crashed,
}

if __name__ == "__main__":
    for name, make in FILES.items():
        if not (HERE / name).exists():
            make(HERE / name)
