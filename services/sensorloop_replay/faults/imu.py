"""Noise over an IMU. It is a function of time, so it is the same wherever a replay starts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import SIZE, TIME
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError, LimitError
from sensorloop.messages.motion import ROS_IMU, Imu
from sensorloop.messages.native import wrapping_of
from sensorloop.sample import Unpacker
from sensorloop.v1.replay_pb2 import Fault
from sensorloop_replay.faults.effect import Bools, Files, Floats, RecordEffect, number
from sensorloop_replay.selection import opened

MAX_TRACE_BYTES = 256 << 20
MAX_SPECTRUM_POINTS = 4096
MAX_HZ = 1e6
# A spectrum becomes so many sines of equal power, each with a random phase on each axis.
SINES = 512
READINGS_AT_ONCE = 1024

# For times in seconds: a row for each, with a column for each axis.
Noise = Callable[[Floats], Floats]


class ImuNoise(RecordEffect):
    takes = ("field", "trace", "trace_channel", "spectrum", "gain")
    on_own_clock = True

    def __init__(self, fault: Fault, channel: Channel, files: Files) -> None:
        super().__init__(fault, channel, files)
        self._field = fault.field or "accel"
        if (shape := _shape(channel, self._field)) is None:
            raise InvalidError(
                f"{channel.name} holds no readings with {self._field} (struct with that "
                "member as floats); field names another"
            )
        if bool(fault.trace) == bool(fault.spectrum):
            raise InvalidError("it needs either trace or spectrum")
        self._gain, self._shape = number(fault, "gain", -1e6, 1e6, 1), shape
        if fault.trace:
            self._noise = _trace(fault, files, self._field, shape)
        else:
            self._noise = _sines(fault, math.prod(shape))

    def alter(self, records: NDArray[Any], hit: Bools, seconds: Floats) -> Bools:
        indices = np.flatnonzero(hit)
        for start in range(0, len(indices), READINGS_AT_ONCE):
            some = indices[start : start + READINGS_AT_ONCE]
            noise = self._gain * self._noise(seconds[some])
            records[self._field][some] += noise.reshape(-1, *self._shape)
        return hit


def _shape(channel: Channel, field: str) -> tuple[int, ...] | None:
    dtype = channel.dtype
    if dtype is None or field not in (dtype.names or ()) or dtype[field].base.kind != "f":
        return None
    return dtype[field].shape


def _readings(channel: Channel) -> Channel:
    if not isinstance(wrapping_of(channel), Imu):
        return channel
    return Channel(channel.name, "struct", dtype=ROS_IMU)


def _trace(fault: Fault, files: Files, field: str, shape: tuple[int, ...]) -> Noise:
    """Less its mean, which is gravity and bias; between its readings linear, and repeated."""
    with opened(files.data_folder, fault.trace) as recording:
        fitting = [
            summary
            for summary in recording.summary()
            if _shape(_readings(summary.channel), field) == shape
            and fault.trace_channel in ("", summary.channel.name)
        ]
        if len(fitting) != 1:
            names = ", ".join(summary.channel.name for summary in fitting)
            cure = f"choose from {names} with trace_channel" if fitting else "it has none"
            raise InvalidError(f"the trace needs one channel with {field} of shape {shape}; {cure}")
        channel, size = fitting[0].channel, fitting[0].payload_bytes
        if size > MAX_TRACE_BYTES:
            raise LimitError(f"the trace has {size} bytes; the limit is {MAX_TRACE_BYTES}")
        times_ns, readings = [np.zeros(0, np.int64)], [np.zeros((0, *shape))]
        for batch in (b for group in recording.groups(channel.name) for b in group.batches):
            if batch.channel == channel and channel.dtype is None:
                readings += [sample.array()[field] for sample in Unpacker().samples(batch)]
                times_ns.append(batch.rows[:, TIME])
            elif batch.channel == channel:
                records = np.frombuffer(batch.payloads(), channel.dtype)
                readings.append(records[field])
                times_ns.append(batch.rows[:, TIME].repeat(batch.rows[:, SIZE] // records.itemsize))
    times, values = np.concatenate(times_ns), np.concatenate(readings).reshape(-1, math.prod(shape))
    if len(times) < 2 or times[0] == times[-1] or not np.isfinite(values).all():
        raise InvalidError("the trace needs finite readings, at two times or more")
    period = (times[-1] - times[0]) / 1e9 * len(times) / (len(times) - 1)
    at = np.append((times - times[0]) / 1e9, period)
    axes = np.ascontiguousarray((np.vstack([values, values[:1]]) - values.mean(axis=0)).T)
    return lambda seconds: np.stack([np.interp(seconds % period, at, axis) for axis in axes], 1)


def _sines(fault: Fault, axes: int) -> Noise:
    hz, density = np.array([(point.hz, point.density) for point in fault.spectrum]).T
    rising = 2 <= len(hz) <= MAX_SPECTRUM_POINTS and (np.diff(hz) > 0).all()
    if not (
        rising and hz[0] >= 0 and hz[-1] <= MAX_HZ and ((density >= 0) & (density < 1e9)).all()
    ):
        raise InvalidError(
            f"a spectrum has 2 to {MAX_SPECTRUM_POINTS} points, with hz rising from 0 or more up "
            f"to {MAX_HZ:.0f}, and no negative density"
        )
    grid = np.unique(np.linspace(hz[:-1], hz[1:], 65))
    power = np.interp(grid, hz, density) ** 2
    below = np.append(0, np.cumsum(np.diff(grid) * (power[1:] + power[:-1]) / 2))
    random = np.random.default_rng(fault.seed)
    shares = (np.arange(SINES) + random.random((axes, SINES))) / SINES
    speeds = 2 * np.pi * np.interp(shares * below[-1], below, grid)
    phases, amplitude = (
        random.uniform(0, 2 * np.pi, (axes, SINES)),
        math.sqrt(2 * below[-1] / SINES),
    )
    return lambda seconds: amplitude * np.sin(seconds[:, None, None] * speeds + phases).sum(axis=2)
