"""How well the host's clock is synchronised, judged by measurements alone."""

import time
from collections import deque
from collections.abc import Callable

from sensorloop.v1.recorder_pb2 import HostClock
from sensorloop_recorder.time_sources import Measurement, SourceError, TimeSources
from sensorloop_runtime.config import ClockLimits

POLL_SECONDS = 0.5
MEASUREMENTS, LEAST_MEASUREMENTS = 16, 4
STALE_SECONDS = 5.0
# What the header of a file calls a host that follows each kind, the better one first.
SYNC_SOURCES = {"pps": "gps", "ptp": "ptp"}


class _Series:
    """One device's latest offsets. What it showed when first asked may be of any age."""

    def __init__(self) -> None:
        self.offsets: deque[int] = deque(maxlen=MEASUREMENTS)
        self._number: int | None = None
        self._changed_at = 0.0

    def add(self, measurement: Measurement, now: float) -> None:
        if self._number is None:
            self._changed_at = now
        elif measurement.number != self._number:
            self.offsets.append(measurement.offset_ns)
            self._changed_at = now
        self._number = measurement.number
        if now - self._changed_at > STALE_SECONDS:
            raise SourceError(f"it has been silent for over {STALE_SECONDS:g} s")


class HostClockMonitor:
    """One thread calls `poll`, every `POLL_SECONDS`; any may read `state`."""

    def __init__(
        self,
        limits: ClockLimits,
        sources: TimeSources | None = None,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._limits, self._sources, self._now = limits, sources or TimeSources(), now
        self._series: dict[str, _Series] = {}
        self.state = HostClock(sync_source="internal")

    def poll(self) -> HostClock:
        kernel = self._sources.kernel()
        state = HostClock(
            kernel_synchronized=kernel.synchronized, kernel_max_error_ns=kernel.max_error_ns
        )
        for kind in SYNC_SOURCES:
            for device in self._sources.devices(kind):
                source = state.sources.add(kind=kind, device=device)
                source.problem = self._measure(source)
                if not (source.problem or kernel.synchronized):
                    # A pulse says when a second begins, and not which one it is.
                    source.problem = "the kernel does not count the clock as synchronised"
        followed = (SYNC_SOURCES[source.kind] for source in state.sources if not source.problem)
        state.sync_source = next(followed, "internal")
        self.state = state
        return state

    def _measure(self, source: HostClock.Source) -> str:
        """Fills in the figures, and returns what speaks against the source."""
        series, limits = self._series.setdefault(source.device, _Series()), self._limits
        read = self._sources.pps if source.kind == "pps" else self._sources.ptp
        try:
            series.add(read(source.device), self._now())
        except SourceError as error:
            series.offsets.clear()
            return str(error)
        if len(offsets := series.offsets) < LEAST_MEASUREMENTS:
            return "it has not been measured for long enough"
        source.offset_ns = round(sum(offsets) / len(offsets))
        source.spread_ns = max(offsets) - min(offsets)
        if source.kind == "pps" and source.spread_ns > limits.pps_spread_ns:
            excess = f"spreads by {source.spread_ns} ns; the limit is {limits.pps_spread_ns:g}"
        elif (worst := max(map(abs, offsets))) > limits.offset_ns:
            excess = f"reaches {worst} ns; the limit is {limits.offset_ns:g}"
        else:
            return ""
        source.flagged = True
        return f"its offset {excess}"
