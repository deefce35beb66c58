"""From the options to the report."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sensorloop import Channel, Recording, load_key
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.formats.folders import is_recording
from sensorloop.v1.preprocess_pb2 import GetPreprocessStatusResponse as Status
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_cli.output import describe, encoding_text, print_json, printable, progress
from sensorloop_cli.preprocess.sinks import sink_for, to_recording
from sensorloop_cli.preprocess.sources import FootageSource, Product, RecordingSource
from sensorloop_preprocess import Preprocessor
from sensorloop_preprocess.plan import Plan, read_chain


def plan_for(config: Path | None, calibration: Path | None, labels: bool) -> Plan:
    chain = read_chain(config) if config else PreprocessChain()
    if labels:
        chain.labels = True
    if calibration:
        chain.undistort.calibration = calibration.name
        return Plan.of(chain, lambda _: calibration)
    return Plan.of(chain, config.parent.joinpath if config else Path)


class Made(NamedTuple):
    channels: dict[str, Channel]
    counts: Counter[str]
    skipped: int
    status: Status


def preprocess(
    path: Path, out: Path, plan: Plan, patterns: list[str], backend: str, force: bool
) -> Made:
    write, is_folder = sink_for(out)
    if not is_folder:
        refuse_to_overwrite(out, force)
    preprocessor = Preprocessor(backend)
    channels: dict[str, Channel] = {}
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        frames: FootageSource | RecordingSource
        if is_recording(path):
            recording = stack.enter_context(Recording(path))
            frames = RecordingSource(recording, patterns)
            headers = filter(None, (segment.header for segment in recording.segments))
            if write is to_recording and any(header.encrypted for header in headers):
                write = partial(to_recording, key=load_key())
        else:
            frames = FootageSource(path)
        scratch = stack.enter_context(drafted(out if is_folder else out.parent, force))
        advance = stack.enter_context(progress(path.name, frames.count))

        def products() -> Iterator[Product]:
            for product in frames.through(preprocessor, plan, advance):
                channels[product.channel.name] = product.channel
                counts[product.channel.name] += 1
                yield product

        write(scratch if is_folder else scratch / out.name, products())
    return Made(channels, counts, frames.skipped, preprocessor.status())


def show(out: Path, made: Made, as_json: bool) -> None:
    channels, counts, skipped, status = made
    if as_json:
        outputs = [
            describe(channel) | {"count": counts[name], "camera_matrix": _matrix(channel)}
            for name, channel in channels.items()
        ]
        report = {"output": str(out), "channels": outputs, "skipped": skipped}
        print_json(report | {"backend": status.backend, "reason": status.reason})
        return
    print(printable(f"{out}, on the {'GPU' if status.backend == 'cuda' else 'CPU'}:"))
    for name, channel in channels.items():
        numbers = channel.calibration.intrinsics if channel.calibration else ()
        lens = "".join(
            f", {n} {v:.2f}" for n, v in zip(("fx", "fy", "cx", "cy"), numbers, strict=False)
        )
        print(printable(f"  {name}: {counts[name]} of {encoding_text(channel)}{lens}"))
    if skipped:
        print(f"  {skipped} frames could not be decoded, and were skipped")


def _matrix(channel: Channel) -> list[list[float]] | None:
    if not (channel.calibration and channel.calibration.intrinsics):
        return None
    fx, fy, cx, cy = channel.calibration.intrinsics
    return [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]
