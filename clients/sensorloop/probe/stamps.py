"""What one channel's own numbers and times give away."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sensorloop.probe.findings import Finding, Limits, found
from sensorloop.probe.trace import Trace
from sensorloop.rhythm import GAP_PERIODS, regular_period_ns
from sensorloop.sample import Flag

# Stamps on a coarser grid, or late ones, give long intervals too, and make up for them this soon.
SETTLING_SAMPLES = 10
SURE_GAP_PERIODS = 2.5
DENSE_SHARE = 0.9
# No sensor's sample is published this soon after it was measured.
INSTANT_NS = 50_000
LEAST_STAMPS = 8


def first_copies(trace: Trace) -> NDArray[np.bool_]:
    """False for a sample that has the number and the time of the one before."""
    return np.append(True, (np.diff(trace.sequence) != 0) | (np.diff(trace.time_ns) != 0))


def check(trace: Trace, limits: Limits) -> Iterator[Finding]:
    channel, name = trace.channel, trace.channel.name
    steps = np.diff(trace.time_ns, prepend=trace.time_ns[0])
    yield from found(name, "backwards", steps < 0, f"by up to {-int(steps.min()) / 1e6:g} ms")
    yield from _reused(trace)
    if channel.metadata.get("placeholder") == "true":
        yield from found(name, "invalid", np.ones(len(trace)), "it is generated placeholder data")
    else:
        yield from found(name, "invalid", trace.has(Flag.INVALID), "the publisher says so")
    yield from found(name, "torn", trace.changes.torn, "rows of several frames of the test pattern")
    yield from _gaps(trace)
    stamped_late = not channel.latched and _stamps_follow_publication(trace)
    if stamped_late:
        detail = "the stamp says when it was sent, and not when it was measured"
        yield from found(name, "publish-time-as-stamp", np.ones(len(trace)), detail)
    is_camera = channel.kind == "camera"
    if trace.exposure_ns.any():
        yield from found(name, "zero-exposure", trace.exposure_ns <= 0, "others have an exposure")
    elif is_camera and (stamped_late or limits.needs_exposure):
        yield from found(name, "zero-exposure", np.ones(len(trace)), "it starts and ends at once")


def _reused(trace: Trace) -> Iterator[Finding]:
    if not (np.diff(trace.sequence) > 0).all():
        again = np.ones(len(trace), bool)
        again[np.unique(trace.sequence, return_index=True)[1]] = False
        detail = f"first {trace.sequence[again.argmax()]}"
        yield from found(trace.channel.name, "sequence-reused", again, detail)


def _gaps(trace: Trace) -> Iterator[Finding]:
    """Each is marked on the sample after it, and the largest of three counts is believed."""
    lost = trace.missed.astype(float)
    if not trace.channel.latched:
        periods = np.zeros(len(trace))
        times, first = _in_order(trace.time_ns)
        periods[first[1:]] = _periods(trace, times)
        lost[first[1:]] = np.maximum(lost[first[1:]], _lost_in_time(periods[first[1:]]))
        numbers, first = _in_order(trace.sequence)
        if len(after := first[1:]):
            # Where the stamps leave no room for a sample, the numbers have begun anew, as in a lap.
            room = np.abs(periods[after] - 1) > GAP_PERIODS - 1
            lost[after] = np.maximum(lost[after], _lost_numbers(trace, numbers) * room)
    lost[-1] += trace.missed_at_end
    told = int(trace.missed.sum()) + trace.missed_at_end
    detail = f"{lost.sum():.0f} samples are missing, of which {told} were reported"
    yield from found(trace.channel.name, "gap", lost, detail)


def _in_order(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    if (np.diff(values) > 0).all():
        return values, np.arange(len(values))
    return np.unique(values, return_index=True)


def _periods(trace: Trace, times: NDArray[Any]) -> NDArray[np.float64]:
    """How many lie between each two of the rising `times`; 0 on a channel that has no period."""
    intervals, rate_hz = np.diff(times.astype(np.uint64)).astype(float), trace.channel.rate_hz
    period = 1e9 / rate_hz if rate_hz else regular_period_ns(intervals)
    return np.asarray(intervals / (period or np.inf))


def _lost_in_time(periods: NDArray[np.float64]) -> NDArray[np.float64]:
    lost = np.where(periods > GAP_PERIODS, np.rint(periods) - 1, 0)
    if len(doubtful := np.flatnonzero((lost > 0) & (periods < SURE_GAP_PERIODS))):
        lag = np.append(0, np.cumsum(periods - 1))
        around = sliding_window_view(np.pad(lag, SETTLING_SAMPLES - 1, "edge"), SETTLING_SAMPLES)
        lasting = around[doubtful + SETTLING_SAMPLES].min(axis=1) - around[doubtful].min(axis=1)
        if (passing := lasting <= 1 / 2).any():
            lost[doubtful[passing | (doubtful >= len(periods) - SETTLING_SAMPLES)]] = 0
    return lost


def _lost_numbers(trace: Trace, numbers: NDArray[Any]) -> NDArray[np.float64]:
    """A derived channel has its source's numbers, and need not have them all."""
    skipped = np.diff(numbers.astype(np.uint64)).astype(float) - 1
    is_dense = not trace.channel.source and np.mean(skipped == 0) >= DENSE_SHARE
    return skipped if is_dense else np.zeros(len(skipped))


def _stamps_follow_publication(trace: Trace) -> bool:
    """Either they are the host's time of that moment, or they jitter just as that does."""
    if len(trace) < LEAST_STAMPS or not trace.is_published:
        return False
    delays = trace.publish_ns - trace.time_ns
    if abs(np.median(delays)) < INSTANT_NS:
        return True
    intervals = np.diff(trace.time_ns)
    jitter = np.median(np.abs(intervals - np.median(intervals)))
    # A replay publishes by the stamps, and to well within a microsecond.
    return bool(250 < np.median(np.abs(np.diff(delays))) < min(jitter / 5, INSTANT_NS))
