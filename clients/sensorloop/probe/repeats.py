"""Telling a payload that is sent again from a sensor whose value rests.

Either gives a run of equal payloads. A run counts as rest unless one of three things rules that
out: the value was noise, it catches up afterwards, or every payload comes equally often.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import PICTURES, VIDEO
from sensorloop.messages.native import holds_pictures, wraps
from sensorloop.probe.changes import GRID
from sensorloop.probe.trace import Trace
from sensorloop.sample import Flag

# How many changes on one side of a run say how the value moves there.
NEAR = 4
# A payload of which so many bytes change each time does not come twice by chance.
WIDE_BYTES = 10
# Two steps of smooth motion go twice as far as one, and two of noise no further.
NOISY_STRIDES = 1.6
CATCH_UP_STEPS = 1.4
# A lossy coder goes on refining a picture that stands still, by up to this share of a large step.
REFINEMENT = 0.1
# The same in levels a pixel, where there is no large step.
STILL_LEVELS = 0.5
REGULAR_SHARE = 0.9
# With fewer changes, or with more samples between them, it is a state and no measurement.
LEAST_RUNS, MAX_HOLD = 6, 32
# How often chance alone may give a finding, on a channel of coarse noise.
FALSE_ALARMS = 0.001

Mask = NDArray[np.bool_]
Column = NDArray[Any]


def repeated(trace: Trace, first_copies: Mask) -> Mask:
    """The samples that only repeat an earlier one's payload. The others are duplicates."""
    result = np.zeros(len(trace), bool)
    judged = np.flatnonzero(first_copies & ~trace.has(Flag.INVALID))
    changed, step, stride, *_ = (column[judged] for column in trace.changes)
    if _is_frozen_video(trace):
        result[judged[1:]] = True
        return result
    new = changed > 0
    if trace.channel.encoding in VIDEO and np.isfinite(step).any():
        new &= ~(step <= REFINEMENT * np.nanpercentile(step, 90))
    new[:1] = True
    starts = np.flatnonzero(new)
    if LEAST_RUNS <= len(starts) < len(judged) and np.isfinite(stride[starts]).any():
        lengths = np.diff(starts, append=len(judged))
        false = _are_false(trace.channel, lengths, changed[starts], step[starts], stride[starts])
        result[judged] = false.repeat(lengths) & ~new
    elif len(starts) < LEAST_RUNS and _is_real_camera(trace.channel):
        result[judged] = ~new
    return result


def frozen_by_a_replay(trace: Trace) -> Mask:
    """All that a replay has altered, if each is the payload before. That takes no motion."""
    injected = trace.has(Flag.INJECTED)
    injected[0] = False
    return np.asarray(injected & (not trace.changes.changed[injected].any()))


def _shows_pictures(channel: Channel) -> bool:
    return channel.encoding in PICTURES or holds_pictures(channel)


def _is_real_camera(channel: Channel) -> bool:
    """Its pictures have noise, and so never rest. Video can lose that, and labels have none."""
    exempt = channel.simulated or channel.source or channel.palette or channel.encoding in VIDEO
    return _shows_pictures(channel) and channel.kind == "camera" and not exempt


def _is_frozen_video(trace: Trace) -> bool:
    """Between keyframes a coder can lose a camera's noise, but no two keyframes come out alike."""
    channel, changes = trace.channel, trace.changes
    is_labels = channel.palette or channel.color_matrix == "identity"
    if channel.kind != "camera" or channel.simulated or is_labels:
        return False
    alike = changes.same_keyframe[trace.has(Flag.KEYFRAME)][1:]
    # A clip in a loop has equal keyframes too.
    return bool(len(alike) and alike.all() and np.nanmedian(changes.step) < STILL_LEVELS * GRID**2)


def _are_false(
    channel: Channel, lengths: Column, changed: Column, step: Column, stride: Column
) -> Mask:
    """For each run, into which `step` leads."""
    known = np.isfinite(stride)
    usual, usual_stride = np.median(step[known]), np.median(stride[known])
    # A state that goes to and fro comes back to its values, which no measurement does.
    if not usual_stride > usual / 4 > 0:
        return np.zeros(len(lengths), bool)
    step = np.where(np.isfinite(step), step, usual)
    before, after, later = _before(step, 0), np.append(step[1:], 0), _after(step, 2)
    in_motion = before >= usual / 2
    fluent = (_before(lengths, 1) == 1) & (np.arange(len(lengths)) >= NEAR)
    catches_up = (
        fluent & (_after(lengths, 1) == 1) & (after >= CATCH_UP_STEPS * np.maximum(before, later))
    )
    # Where part of a payload can rest, so can all of it.
    wide = changed[1:].min() >= max(WIDE_BYTES, np.median(changed[1:]) / 2)
    noisy = usual_stride < NOISY_STRIDES * usual
    if _shows_pictures(channel):
        # The distance between pictures soon stops growing with the motion.
        false = catches_up & (lengths > 2) | wide
    elif wide:
        false = catches_up | noisy & (_before(lengths, 1) <= MAX_HOLD)
    else:
        unlikely = len(lengths) * 0.5 ** (lengths - 1.0) < FALSE_ALARMS
        # The bytes of a smooth value look like noise too.
        measured = (channel.dtype is not None or wraps(channel)) and not channel.simulated
        false = catches_up & (lengths > NEAR) | unlikely & fluent & (noisy and measured)
    # A bus carries each message at its own cycle, changed or not.
    return np.asarray(false & in_motion | _are_regular(lengths) & (channel.kind != "can"))


def _are_regular(lengths: Column) -> Mask:
    """Whether nearly every payload comes the same number of times, or one more."""
    inner = lengths[1:-1]
    least = int(np.percentile(inner, 10))
    share = np.mean((inner == least) | (inner == least + 1))
    return np.asarray((1 < least <= MAX_HOLD and share >= REGULAR_SHARE) & (lengths <= least + 1))


def _before(values: Column, distance: int) -> Column:
    """The mean of the NEAR values that end so far before each place."""
    padded = np.pad(values, (NEAR - 1 + distance, 0), "edge")
    return np.asarray(sliding_window_view(padded, NEAR).mean(axis=1)[: len(values)])


def _after(values: Column, distance: int) -> Column:
    return _before(values[::-1], distance)[::-1]
