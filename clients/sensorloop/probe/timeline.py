"""A picture of a report: a lane for each channel, with its samples, and one for each finding."""

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.probe.clocks import is_paced
from sensorloop.probe.report import Report
from sensorloop.probe.trace import Trace

WIDTH, LABELS, MARGIN, LANE = 1400, 330, 24, 22
MAX_LANES, MAX_LABEL, TICKS = 400, 38, 10
# As BGR.
PAPER, RULE, INK, SAMPLE, FAULT = (
    (255, 255, 255),
    (225, 225, 225),
    (40, 40, 40),
    (170, 115, 45),
    (50, 50, 215),
)


def draw(report: Report) -> NDArray[np.uint8]:
    """Along the time of publication, where there is a real one; or else along each one's stamps."""
    seconds = _seconds(list(report.traces.values()))
    faulty = {finding.channel for finding in report.findings}
    lanes = []
    for name in sorted(seconds, key=lambda name: name not in faulty):
        lanes.append((name, seconds[name], SAMPLE))
        own = (finding for finding in report.findings if finding.channel == name)
        lanes += [(f"    {f.kind}: {len(f.samples)}", seconds[name][f.samples], FAULT) for f in own]
    lanes, left_out = lanes[:MAX_LANES], len(lanes) - MAX_LANES
    length = max(max(float(times.max()) for times in seconds.values()), 1e-3)
    scale, bottom = (WIDTH - LABELS - 2 * MARGIN) / length, MARGIN + LANE * len(lanes)
    canvas = np.full((bottom + 2 * MARGIN, WIDTH, 3), PAPER, np.uint8)
    step = min(
        s
        for n in (1, 2, 5, 10)
        if (s := n * 10 ** np.floor(np.log10(length / TICKS))) * TICKS >= length
    )
    for tick in np.arange(0, length + step / 1000, step):
        x = LABELS + round(tick * scale)
        canvas[MARGIN:bottom, x] = RULE
        _write(canvas, f"{tick:g} s", x - 10, bottom + MARGIN - 4, INK)
    for number, (label, times, color) in enumerate(lanes):
        top = MARGIN + LANE * number
        shown = label if len(label) <= MAX_LABEL else f"...{label[3 - MAX_LABEL :]}"
        _write(canvas, shown, MARGIN, top + LANE - 7, FAULT if color == FAULT else INK)
        columns = LABELS + np.flatnonzero(np.bincount(np.rint(times * scale).astype(np.intp)))
        for widening in range(3 if color == FAULT else 1):
            canvas[top + 4 : top + LANE - 4, columns + widening] = color
    if left_out > 0:
        _write(canvas, f"and {left_out} more lanes", MARGIN, bottom + MARGIN - 4, INK)
    return canvas


def _seconds(traces: list[Trace]) -> dict[str, NDArray[np.float64]]:
    streams = [trace for trace in traces if not trace.channel.latched] or traces
    if any(map(is_paced, streams)) or not any(trace.is_published for trace in streams):
        zero = min(int(trace.publish_ns.min()) for trace in streams)
        return {t.channel.name: np.maximum(t.publish_ns - float(zero), 0) / 1e9 for t in traces}
    return {t.channel.name: (t.time_ns - float(t.time_ns.min())) / 1e9 for t in traces}


def _write(canvas: NDArray[np.uint8], text: str, x: int, y: int, color: tuple[int, ...]) -> None:
    shown = "".join(c if c.isprintable() else "?" for c in text)
    cv2.putText(canvas, shown, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.45, color, 1, cv2.LINE_AA)
