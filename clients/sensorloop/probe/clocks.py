"""Channels against each other and against the host: latency, offsets and drift.

Samples that were measured at one time should be published at about one time, however fast a
simulation or a replay runs. A channel's lag is how much later than the others it publishes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import REPLAY_PREFIX
from sensorloop.probe.findings import Finding, Limits, found
from sensorloop.probe.trace import Trace
from sensorloop.sample import Flag

SECOND_NS = 10**9
# What each clock reads at the host's zero, with the leap seconds that are in force since 2017.
ZEROS_NS = {"internal": 0, "ptp": 37 * SECOND_NS, "gps": (18 - 315_964_800) * SECOND_NS}
# A clock within this of the host's is taken to be set by it.
SAME_DAY_NS = 86_400 * SECOND_NS
MAX_REFERENCES, MAX_POINTS = 5, 100_000
# Faster than a replay can go, a file was written from memory, and its publish times say nothing.
MAX_PACE = 12
LEAST_SAMPLES, WINDOWS, LEAST_WINDOWS = 4, 16, 6
# A lag that varies by less is made by a schedule, and counts from the second figure on.
EXACT_NS, EXACT_TOLERANCE_NS = 2_000, 500_000
# A replay that is paused or falls behind moves a few samples, and a fault at least this share.
STRUCK_SHARE = 0.25
LEAST_DRIFT_NS = 100_000
# Beyond this, a clock runs at another rate on purpose.
MAX_HOST_DRIFT_PPM = 20_000

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Latency(NamedTuple):
    values_ns: Floats
    beside: str
    """`host` for the true latency, and `others` for the lag."""


class Clocks:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self._traces = [t for t in traces if not t.channel.latched and len(t) >= LEAST_SAMPLES]
        self._injected = {t.channel.name for t in traces if t.has(Flag.INJECTED).any()}
        self._strangers: dict[str, str] = {}
        groups = defaultdict(list)
        for prefix, run in _runs(self._traces).items():
            self._strangers.update(_strangers(run))
            for trace in run:
                if is_paced(trace) and trace.channel.name not in self._strangers:
                    groups[prefix, trace.channel.clock].append(trace)
        self._lags = {name: lag for group in groups.values() for name, lag in _lags(group)}

    def latency(self, trace: Trace) -> Latency | None:
        if (delays := host_delays(trace)) is not None:
            return Latency(delays, "host")
        lags = self._lags.get(trace.channel.name)
        return None if lags is None else Latency(lags[np.isfinite(lags)], "others")

    def injected(self, trace: Trace) -> Mask:
        """Less what a job has made of injected samples, which has the job's own latency."""
        return trace.has(Flag.INJECTED) & (trace.channel.source not in self._injected)

    def vouch_for(self, trace: Trace) -> bool:
        """Whether it has been set beside a channel that no replay has altered."""
        sound = (t for t in self._traces if not t.has(Flag.INJECTED).all())
        clocks = {t.channel.clock for t in sound if t.channel.name in self._lags}
        return trace.channel.name in self._lags and trace.channel.clock in clocks

    def check(self, limits: Limits) -> Iterator[Finding]:
        for trace in self._traces:
            name = trace.channel.name
            if cause := self._strangers.get(name):
                yield from found(name, "clock-mismatch", np.ones(len(trace)), cause)
            elif is_paced(trace):
                drift = self._drift(trace, limits)
                yield from [drift] if drift else list(self._offsets(trace, limits))[:1]

    def _drift(self, trace: Trace, limits: Limits) -> Finding | None:
        lags, candidates = self._lags.get(trace.channel.name), []
        # A job's backlog can grow steadily too, though never exactly.
        if lags is not None and (not trace.channel.source or _is_exact(lags)):
            candidates.append((lags, "the others", np.inf))
        if trace.channel.clock != "simulation" and not trace.channel.source:
            delays = trace.publish_ns - trace.time_ns
            candidates.append(((delays - delays[0]).astype(float), "the host", MAX_HOST_DRIFT_PPM))
        for values, beside, most in candidates:
            ppm, samples = _slope_ppm(trace, values)
            if limits.drift_ppm < abs(ppm) < most:
                how = "slower" if ppm > 0 else "faster"
                detail = f"its clock runs {abs(ppm):.0f} ppm {how} than {beside}"
                return Finding(trace.channel.name, "drift", samples, detail)
        return None

    def _offsets(self, trace: Trace, limits: Limits) -> Iterator[Finding]:
        channel, kind = trace.channel, "clock-mismatch"
        injected = self.injected(trace)
        if (lags := self._lags.get(channel.name)) is not None:
            sweep_ns = 1e9 / channel.rate_hz if channel.kind == "lidar" and channel.rate_hz else 0
            allowed = limits.latency_ns + max(int(trace.exposure_ns.max()), sweep_ns)
            # One that has been overtaken is late too, which `backwards` says.
            in_order = trace.time_ns == np.maximum.accumulate(trace.time_ns)
            off = (np.abs(lags) > EXACT_TOLERANCE_NS) & in_order
            off = off & _exact(trace, lags) | _struck(off, injected & np.isfinite(lags))
            # A queue or a stall makes some samples late, and a wrong clock all.
            off |= (np.nanmin(lags) > allowed) | (np.nanmedian(lags) < -allowed)
            if off.any():
                lag_ms = float(np.nanmedian(lags[off])) / 1e6
                how = "later" if lag_ms > 0 else "earlier"
                detail = (
                    f"published {abs(lag_ms):.4g} ms {how} than other channels' samples of its time"
                )
                yield from found(channel.name, kind, off, detail)
        if injected.any() and (np.diff(trace.time_ns) > 0).all():
            steps, waits = np.diff(trace.time_ns), np.diff(trace.publish_ns)
            errors = np.append(0, np.abs(waits - steps * np.median(waits / steps)))
            detail = f"its publication strays from its stamps by up to {errors.max() / 1e6:.4g} ms"
            off, edges = errors > EXACT_TOLERANCE_NS, np.diff(injected, prepend=injected[0])
            off = _struck(off, injected) | _struck(off, edges)
            yield from found(channel.name, kind, off, detail)
        if (delays := host_delays(trace)) is not None:
            ahead_ns = -float(np.median(delays))
            if ahead_ns > max(channel.clock_accuracy_ns, limits.latency_ns):
                detail = f"stamped {ahead_ns / 1e6:.4g} ms after it was published"
                yield from found(channel.name, kind, delays < 0, detail)


def is_paced(trace: Trace) -> bool:
    """Whether most of it was published about as fast as it was measured, or more slowly."""
    marks = np.linspace(0, len(trace) - 1, min(len(trace), LEAST_SAMPLES + 1)).astype(int)
    steps, waits = np.diff(trace.time_ns[marks]), np.diff(trace.publish_ns[marks])
    paced = (steps > 0) & (waits >= steps / MAX_PACE)
    return bool(2 * paced.sum() >= max(len(paced), 1)) and trace.is_published


def host_delays(trace: Trace) -> Floats | None:
    """From measurement to publication, for a clock that tells the time of day."""
    if trace.channel.clock in ZEROS_NS and is_paced(trace):
        delays = (trace.publish_ns - trace.time_ns).astype(float) + ZEROS_NS[trace.channel.clock]
        # Of a replay, the stamps are of another day or hour.
        if abs(np.median(delays)) < SAME_DAY_NS and not _is_exact(delays - delays[0]):
            return np.asarray(delays)
    return None


def _runs(traces: Sequence[Trace]) -> dict[str, list[Trace]]:
    """A replay under a prefix has a time of its own, and so has what jobs make of it."""
    prefixes = {trace.channel.metadata.get(REPLAY_PREFIX, "") for trace in traces} | {""}
    runs = defaultdict(list)
    for trace in traces:
        runs[max(filter(trace.channel.name.startswith, prefixes), key=len)].append(trace)
    return runs


def _struck(off: Mask, suspects: Mask) -> Mask:
    """The suspects that are off, if enough of them are."""
    struck = off & suspects
    return np.asarray(struck & (struck.sum() >= STRUCK_SHARE * suspects.sum()))


def _span(times: NDArray[np.int64]) -> int:
    return int(times.max()) - int(times.min())


def _strangers(traces: Sequence[Trace]) -> Iterator[tuple[str, str]]:
    """The channels whose stamps cannot be set beside those of most others, and why."""
    if not traces:
        return
    clock = Counter(trace.channel.clock for trace in traces).most_common(1)[0][0]
    usual = sorted((t for t in traces if t.channel.clock == clock), key=lambda t: t.time_ns[0])
    main = usual[(len(usual) - 1) // 2]
    for trace in traces:
        name, own = trace.channel.name, trace.channel.clock
        if own != clock:
            if "simulation" in (own, clock):
                yield name, f"it is on the {own} clock, and {main.channel.name} on the {clock} one"
            continue
        apart, published = (
            _apart(getattr(trace, c), getattr(main, c)) for c in ("time_ns", "publish_ns")
        )
        if apart > MAX_PACE * published + max(_span(trace.time_ns), _span(main.time_ns), SECOND_NS):
            yield name, f"its stamps are {apart / 1e9:.4g} s away from those of {main.channel.name}"


def _apart(these: NDArray[np.int64], those: NDArray[np.int64]) -> int:
    return max(0, int(these.min()) - int(those.max()), int(those.min()) - int(these.max()))


def _lags(group: Sequence[Trace]) -> Iterator[tuple[str, Floats]]:
    """Beside the median of a few of them. NaN where most of those have no samples of that time."""

    def doubt(trace: Trace) -> tuple[bool, bool]:
        return bool(trace.has(Flag.INJECTED).any()), bool(trace.channel.source)

    least = min(map(doubt, group))
    chosen = sorted((t for t in group if doubt(t) == least), key=len)[-MAX_REFERENCES:]
    zero_time, zero_publish = group[0].time_ns[0], group[0].publish_ns[0]
    curves = []
    for reference in chosen:
        every = slice(None, None, len(reference) // MAX_POINTS + 1)
        times, first = np.unique(reference.time_ns[every] - zero_time, return_index=True)
        curves.append((reference, times, reference.publish_ns[every][first] - zero_publish))
    for trace in group if len(group) > 1 else ():
        times, published = trace.time_ns - zero_time, trace.publish_ns - zero_publish
        others = [c for c in curves if not _apart(c[0].publish_ns, trace.publish_ns)]
        if others:
            expected = [np.interp(times, x, y, np.nan, np.nan) for _, x, y in others]
            # The lower of two medians, since a sample can be late and not early. NaN sorts last.
            ranked = np.sort(expected, axis=0)
            voices = np.isfinite(ranked).sum(axis=0)
            lags = published - ranked[np.maximum(voices - 1, 0) // 2, np.arange(len(times))]
            lags[2 * voices <= voices.max()] = np.nan
            if np.isfinite(lags).any():
                yield trace.channel.name, lags


def _exact(trace: Trace, lags: Floats) -> Mask:
    """Which are in a row of several that do not vary, and were not published in one burst."""
    steps, waits = np.diff(trace.time_ns), np.diff(trace.publish_ns)
    steady = (np.abs(np.diff(lags)) < EXACT_NS) & (steps > 0) & (MAX_PACE * waits >= steps)
    rows = np.convolve(steady, np.ones(LEAST_SAMPLES), "full") == LEAST_SAMPLES
    return np.asarray(
        np.convolve(rows, np.ones(LEAST_SAMPLES + 1))[LEAST_SAMPLES - 1 :][: len(lags)] > 0
    )


def _is_exact(lags: Floats) -> bool:
    """Whether they follow straight lines."""
    bends = np.abs(np.diff(lags[np.isfinite(lags)], 2))
    return bool(len(bends) and np.median(bends) < EXACT_NS)


def _slope_ppm(trace: Trace, lags: Floats) -> tuple[float, NDArray[np.intp]]:
    """Of the least lag in each window, since delays only add, with the samples that it holds for.

    It is 0 unless the windows of at least a third of the time lie on one line.
    """
    known = np.flatnonzero(np.isfinite(lags))
    windows = np.array_split(known, max(1, min(WINDOWS, len(known) // 2)))
    if len(windows) < LEAST_WINDOWS:
        return 0, known
    least = [window[lags[window].argmin()] for window in windows]
    x, y = (trace.publish_ns[least] - trace.publish_ns[least[0]]).astype(float), lags[least]
    for count in range(len(windows), LEAST_WINDOWS - 1, -1):
        for start in range(len(windows) - count + 1):
            xs, ys = x[start : start + count], y[start : start + count]
            if (np.diff(xs) > 0).all():
                slope = (ys[-1] - ys[0]) / (xs[-1] - xs[0])
                scatter = np.ptp(ys - slope * xs)
                # Of many stretches, one can look straight by chance, and so needs to be straighter.
                if abs(ys[-1] - ys[0]) > LEAST_DRIFT_NS + scatter * (
                    8 if count == len(windows) else 50
                ):
                    return slope * 1e6, np.concatenate(windows[start : start + count])
    return 0, known
