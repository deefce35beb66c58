"""All that is done with a recording: a long one, and those of many channels, segments and marks."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth

import sensorloop
from benchmarks.scale.bench import Bench
from sensorloop import Channel, Recording, Writer, layouts, probe
from sensorloop.formats.osi_messages import osi_channel
from sensorloop.rec import edit
from sensorloop.rec.describe import describe
from sensorloop.rec.recover import recover
from sensorloop.rec.verify import verify
from sensorloop_sim.highway import STEP_NS, Highway

NAME = "drive"
DBC = b'BO_ 1 WHEELS: 8 ECU\n SG_ LEFT : 0|16@1+ (0.01,0) [0|0] "km/h" ECU\n'


def _imus(count: int, rate_hz: int) -> list[Channel]:
    names = ["imu", *(f"unit{n}/imu" for n in range(1, count))]
    return [Channel(name, "struct", "imu", rate_hz=rate_hz, dtype=layouts.IMU) for name in names]


def _second(channel: Channel, second: int) -> tuple[np.typing.NDArray[np.void], Sequence[int]]:
    count = int(channel.rate_hz)
    records, noise = np.zeros((count, 1), channel.dtype), np.random.default_rng(second)
    if channel.kind == "can":
        records["id"], records["length"] = noise.integers(1, 9, (count, 1)), 8
        records["data"] = noise.integers(0, 256, (count, 1, 8))
    else:
        records["accel"] = noise.normal(size=(count, 1, 3))
    return records, range(second * 10**9, (second + 1) * 10**9, 10**9 // count)


def _record(
    bench: Bench,
    channels: Sequence[Channel],
    seconds: int,
    truth: bool = False,
    rotating: bool = False,
    marks: int = 0,
) -> int:
    content = [[_second(channel, second) for channel in channels] for second in range(seconds)]
    rate_hz = 10**9 // STEP_NS * truth
    frames = [frame.SerializeToString() for frame in islice(Highway(0), seconds * rate_hz)]
    with bench.timing("Writer"), Writer(bench.recordings / NAME, segment_bytes=1e12) as out:
        out.attach("car.dbc", DBC)
        senders = list(map(out.channel, channels))
        truths = out.channel(osi_channel("truth", GroundTruth)) if truth else None
        for second, readings in enumerate(content):
            if rotating and second:
                out.rotate()
            for sender, reading in zip(senders, readings, strict=True):
                sender.send_many(*reading)
            for number in range(second * rate_hz, (second + 1) * rate_hz) if truths else ():
                truths.send(frames[number], number * STEP_NS)  # type: ignore[union-attr]
            for number in range(marks // seconds):
                out.mark("event", number=number)
    return len(frames) + seconds * sum(int(channel.rate_hz) for channel in channels)


def long(bench: Bench, seconds: int) -> None:
    can = Channel("can", "struct", "can", rate_hz=1000, dtype=layouts.CAN)
    _use(bench, _record(bench, [*_imus(2, 200), can], seconds, truth=True), seconds)


def wide(bench: Bench, channels: int) -> None:
    _use(bench, _record(bench, _imus(channels, 20), 5), 5)


def segmented(bench: Bench, segments: int) -> None:
    _use(bench, _record(bench, _imus(10, 20), segments, rotating=True), segments)


def marked(bench: Bench, marks: int) -> None:
    _use(bench, _record(bench, _imus(2, 20), 10, marks=marks), 10)
    bench.loop.recordings.start("live")
    with bench.timing("a tenth as many marks through the recorder"):
        for number in range(marks // 10):
            bench.loop.recordings.mark("live", "event", number=number)


def _use(bench: Bench, samples: int, seconds: int) -> None:
    _in_process(bench, samples, seconds)
    _through_services(bench, samples)
    bench.command("info", NAME)
    bench.command("verify", NAME)
    bench.command("cut", NAME, "-o", "c.rec", "--start", 1)
    bench.command("merge", "first.rec", "second.rec", "-o", "m.rec")
    bench.command("recover", NAME, "-o", "r.rec")
    bench.command("probe", NAME, statuses=(0, 1))
    bench.command("export", NAME, "-o", "e.mcap")
    bench.command("import", "e.mcap", "-o", "i.rec")
    bench.command("find", NAME, "imu.accel[0] > 2")
    bench.command("diff", NAME, "r.rec")
    bench.command("play", NAME, "--rate", "unlimited")


def _count(items: Iterable[object]) -> int:
    return sum(1 for _ in items)


def _in_process(bench: Bench, samples: int, seconds: int) -> None:
    path, folder, middle_ns = bench.recordings / NAME, bench.folder, seconds * 10**9 // 2
    with bench.timing("Recording"):
        recording = Recording(path)
    with bench.timing("describe"):
        assert describe(recording).samples == samples
    with bench.timing("samples"):
        assert _count(recording.samples()) == samples
    with bench.timing("seek"):
        assert next(recording.samples(start_ns=middle_ns)).time_ns == middle_ns
    with bench.timing("values"):
        assert _count(sample.values() for sample in recording.samples()) == samples
    with bench.timing("join"):
        assert all(o["unit1/imu"] for _, o in recording.join("imu", "unit1/imu", max_age_ns=1))
    with bench.timing("verify"):
        assert verify(path).samples == samples
    with bench.timing("cut"):
        count = edit.cut(recording, folder / "first.rec", end_ns=middle_ns)
        assert count + edit.cut(recording, folder / "second.rec", start_ns=middle_ns) == samples
    with bench.timing("merge"):
        halves = [Recording(folder / name) for name in ("first.rec", "second.rec")]
        assert edit.merge(halves, folder / "merged.rec") == samples
    with bench.timing("recover"):
        assert not recover(path, folder / "recovered.rec").lost
    with bench.timing("probe"):
        probe.examine(probe.of_recording(recording))
    for suffix in "mcap", "csv":
        with bench.timing(f"export to {suffix}"):
            assert sum(sensorloop.export(path, folder / f"a.{suffix}").channels.values()) == samples
    with bench.timing("import from mcap"):
        report = sensorloop.import_files(folder / "a.mcap", folder / "imported.rec")
        # The export has added topics for viewers.
        assert sum(report.channels[name] for name in recording.channels) == samples


def _through_services(bench: Bench, samples: int) -> None:
    loop = bench.loop
    with bench.timing("DescribeRecording"):
        assert loop.recordings.describe(NAME).samples == samples
    with bench.timing("DownloadRecording"):
        loop.recordings.download(NAME, bench.folder / "downloaded")
    with bench.timing("a replay's start and seek"):
        replay = loop.replays.start(NAME, paused=True)
        replay.seek(1)
        replay.stop()
    with bench.timing("a replay into a recording"):
        loop.recordings.start("again")
        loop.replays.start(NAME, rate="unlimited").wait()
        assert sum(o.samples for o in loop.recordings.stop("again").outputs.values()) == samples
    with bench.timing("AnnotateRecording"):
        loop.recordings.tag("again", {"car": "7"})
