"""Each channel's figures, and all findings."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.probe import stamps
from sensorloop.probe.clocks import Clocks
from sensorloop.probe.findings import KINDS, Finding, Limits, found
from sensorloop.probe.repeats import frozen_by_a_replay, repeated
from sensorloop.probe.trace import Trace
from sensorloop.rhythm import GAP_PERIODS

DEFAULT_LIMITS = Limits()


@dataclass
class Report:
    traces: dict[str, Trace]
    channels: list[dict[str, Any]]
    findings: list[Finding]

    def as_dict(self) -> dict[str, Any]:
        findings = [
            {
                "channel": channel,
                "kind": kind,
                "count": len(samples),
                "first_ns": int(self.traces[channel].time_ns[samples[0]]),
                "detail": detail,
            }
            for channel, kind, samples, detail in self.findings
        ]
        return {"ok": not findings, "channels": self.channels, "findings": findings}


def examine(
    traces: Sequence[Trace], limits: Limits = DEFAULT_LIMITS, ignored: Collection[str] = ()
) -> Report:
    """Findings of the `ignored` kinds are left out."""
    clocks = Clocks(traces)
    findings, channels = list(clocks.check(limits)), []
    mistimed = {finding.channel for finding in findings}
    for trace in traces:
        name, distinct = trace.channel.name, stamps.first_copies(trace)
        own = list(stamps.check(trace, limits))
        if not trace.channel.latched:
            again = repeated(trace, distinct)
            unexplained = not (own or again.any() or name in mistimed)
            if unexplained and clocks.injected(trace).any():
                again = frozen_by_a_replay(trace)
                own += () if again.any() else _unchecked(trace, clocks)
            distinct &= ~again
            share = f"{np.count_nonzero(distinct)} of {len(trace)} samples are distinct"
            own += found(name, "repeated", again, share)
        findings += own
        latency = clocks.latency(trace)
        channels.append(
            {
                "name": name,
                "samples": len(trace),
                "nominal_hz": trace.channel.rate_hz or None,
                **_rhythm(trace, distinct),
                "gaps": sum(len(finding.samples) for finding in own if finding.kind == "gap"),
                "latency_ms": latency and _quantiles(latency.values_ns),
                "latency_beside": latency and latency.beside,
                "receipt_ms": _quantiles(trace.receipt_ns),
            }
        )
    findings = [finding for finding in findings if finding.kind not in ignored]
    findings.sort(key=lambda finding: (finding.channel, KINDS.index(finding.kind)))
    return Report({trace.channel.name: trace for trace in traces}, channels, findings)


def _unchecked(trace: Trace, clocks: Clocks) -> Iterator[Finding]:
    """A delay or an offset of all samples shows only beside another channel."""
    if clocks.injected(trace).all() and not clocks.vouch_for(trace):
        detail = "a replay has altered every sample, and no sound channel shows whether in time"
        yield from found(trace.channel.name, "clock-mismatch", np.ones(len(trace)), detail)


def _rhythm(trace: Trace, distinct: NDArray[np.bool_]) -> dict[str, float | None]:
    """Jitter is the standard deviation of the intervals, less those that are gaps."""
    intervals = np.diff(np.sort(trace.time_ns[distinct]).astype(np.uint64)).astype(float)
    if not intervals.any():
        return {"distinct_hz": None, "jitter_ms": None}
    usual = intervals[intervals <= GAP_PERIODS * np.percentile(intervals, 75)]
    rate_hz = 1e9 * len(intervals) / intervals.sum()
    return {"distinct_hz": _rounded(rate_hz), "jitter_ms": round(float(usual.std()) / 1e6, 4)}


def _quantiles(values_ns: NDArray[Any]) -> dict[str, float] | None:
    if not len(values_ns):
        return None
    values = np.percentile(values_ns, [50, 95, 100]) / 1e6
    return dict(zip(("p50", "p95", "max"), (np.round(values, 3) + 0).tolist(), strict=True))


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
