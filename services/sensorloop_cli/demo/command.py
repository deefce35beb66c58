"""The demo from start to end, and its report."""

import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import sensorloop
from sensorloop.drafts import drafted, refuse_to_overwrite
from sensorloop.errors import Error, file_errors
from sensorloop.rec.mapped import segment_paths
from sensorloop.services import recording_folder
from sensorloop_cli.cluster import Cluster
from sensorloop_cli.demo import picture, stages
from sensorloop_cli.demo.source import Drive, Source
from sensorloop_cli.output import print_json, print_table, printable, progress, size_text
from sensorloop_runtime.config import Settings
from sensorloop_runtime.host import free_port

__all__ = ["Drive", "demo"]


def demo(drive: Drive, out: Path | None, force: bool, as_json: bool) -> None:
    report = _run(
        drive, (out or Path("demo-output", time.strftime("%Y%m%d-%H%M%S"))).absolute(), force
    )
    if as_json:
        print_json(report)
    else:
        _print(report)
    if different := [
        name for name, channel in report["channels"].items() if not channel["identical"]
    ]:
        raise Error(f"the replay differs from what was published: {', '.join(different)}")
    if report["label_iou"] != 1:
        raise Error(f"the labels came back changed, with an IoU of {report['label_iou']}")


def _run(drive: Drive, out: Path, force: bool) -> dict[str, Any]:
    source = Source(drive)
    recording, image = out / "demo.rec", out / "demo.png"
    for path in recording, image:
        refuse_to_overwrite(path, force)
    with (
        drafted(out, force) as scratch,
        progress("driving and replaying", 2 * drive.seconds) as advance,
    ):
        settings = Settings(port=free_port(), data=scratch, log_level="warning")
        with Cluster(settings), settings.connect(name="demo") as loop:
            live = stages.run_live(loop, source, drive, advance)
            replayed = stages.run_replay(loop, advance)
        segments = segment_paths(recording_folder(settings.data, stages.RECORDING))
        if len(segments) > 1:
            raise Error("the recorder was restarted during the demo")
        segments[0].replace(scratch / recording.name)
    with file_errors(image):
        image.write_bytes(cv2.imencode(".png", picture.draw(replayed.last))[1].tobytes())
    with sensorloop.Recording(recording) as stored:
        recorded = {summary.channel.name: summary.count for summary in stored.summary()}

    channels, nothing = {}, stages.Fingerprint(0, "")
    for name in sorted(live.published | replayed.received):
        sent, got = live.published.get(name, nothing), replayed.received.get(name, nothing)
        counts = {
            "published": sent.samples,
            "recorded": recorded.get(name, 0),
            "replayed": got.samples,
        }
        channels[name] = counts | {"identical": sent == got, "sha256": sent.sha256}
        if seen := live.arrivals.get(name):
            span = seen.times[-1] - seen.times[0]
            channels[name] |= {
                "fps": round((len(seen.times) - 1) / span, 1) if span else 0.0,
                "p95_ms": round(float(np.percentile(seen.latencies, 95)) * 1000, 1),
                "bytes_a_frame": seen.payload_bytes // len(seen.times),
            }
    return {
        "recording": str(recording),
        "picture": str(image),
        "identical": all(channel["identical"] for channel in channels.values()),
        "label_iou": stages.label_iou(source, replayed.labels),
        "channels": channels,
    }


def _print(report: dict[str, Any]) -> None:
    rows = []
    for name, c in report["channels"].items():
        speed = (c["fps"], c["p95_ms"], size_text(c["bytes_a_frame"])) if "fps" in c else ()
        rows.append((name, c["published"], c["recorded"], c["replayed"], *speed))
    print_table(
        ["channel", ">published", ">recorded", ">replayed", ">FPS", ">p95 ms", ">a frame"], rows
    )
    print(f"\nreplay identical: {'yes' if report['identical'] else 'NO'}")
    print(f"label IoU: {report['label_iou']}")
    for key in "recording", "picture":
        print(printable(f"{key}: {report[key]}"))
