"""When a sensor with a rate of its own measures, in simulation time alone."""

from fractions import Fraction

from sensorloop.formats.osi_messages import JITTER_NS


class Trigger:
    """Fires at the multiples of its period, so that a restart changes nothing.

    A trigger takes the newest frame that is not later than it. Which one that is shows only when
    a frame comes on the trigger or after it. No frame is taken twice.
    """

    def __init__(self, rate_hz: float) -> None:
        period = 10**9 / Fraction(str(rate_hz))
        self._numerator, self._denominator = period.as_integer_ratio()
        # The first trigger that the last frame could serve; None if it has served one.
        self._waiting: int | None = None
        self._fired: int | None = None

    def advance(self, time_ns: int) -> tuple[int | None, bool]:
        """For the next frame: when the frame before is to be measured, and whether this one is."""
        count = -(-(time_ns - JITTER_NS) * self._denominator // self._numerator)
        coming = count * self._numerator // self._denominator
        overdue = self._waiting if self._waiting is not None and self._waiting < coming else None
        due = coming <= time_ns + JITTER_NS
        fires = due and coming != self._fired
        self._waiting = None if due else coming
        self._fired = coming if due else self._fired
        return overdue, fires
