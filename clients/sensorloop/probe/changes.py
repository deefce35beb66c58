"""How much each payload differs from those before it. It keeps no more than two of them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from sensorloop.batch import OFFSET, SIZE, Batch, new_rows, place_payloads
from sensorloop.channel import Channel
from sensorloop.encodings import PICTURES, VIDEO
from sensorloop.errors import DecodeError, Error
from sensorloop.lidar.sweeps import holds_packets
from sensorloop.media.pattern import frames_in
from sensorloop.messages.native import wraps
from sensorloop.rec.format import crc32c
from sensorloop.sample import Flag, Sample, Unpacker

# A payload is looked at in so many bytes, and a picture on a grid with so many points a side.
PROBES, GRID = 64, 48
# Sums of larger values would not fit the distances.
_LARGEST = 1e30

Floats = NDArray[np.float32]


class Changes(NamedTuple):
    """A row for each sample."""

    changed: NDArray[np.uint8]
    """How many probed bytes differ from the last payload's; of a picture, as many in proportion.

    It is 0 only for the same payload.
    """
    step: Floats
    """The distance of its values from the last payload's."""
    stride: Floats
    """The same from the last payload but one that differed: for noise, no more than a step."""
    torn: NDArray[np.bool_]
    same_keyframe: NDArray[np.bool_]
    """Whether it is a keyframe with exactly the picture of the keyframe before."""


class ChangeMeter:
    """For one channel's batches, in their order."""

    def __init__(self, decode: bool) -> None:
        self._decode, self._unpacker = decode, Unpacker()
        self._probed = np.zeros((1, PROBES), np.uint8)
        self._identity = np.full((1, 2), -1)
        self._values: NDArray[Any] = np.zeros((0, 0))
        self._keyframe = -1

    def measure(self, batch: Batch) -> Changes:
        if not (self._decode and _has_content(batch.channel)):
            return self._measure(batch)
        parts = map(self._measure, _contents(self._unpacker.samples(batch)))
        return Changes(*map(np.concatenate, zip(*parts, strict=True)))

    def _measure(self, batch: Batch) -> Changes:
        changed, frames = self._changed(batch), np.zeros(len(batch.rows))
        values: NDArray[Any] = self._probed
        is_picture = batch.channel.encoding in PICTURES and self._decode
        same_keyframe = np.zeros(len(frames), bool)
        if is_picture:
            values, frames, same_keyframe = self._pictures(batch)
        elif batch.channel.dtype is not None:
            values = _mean_records(batch)
        new = changed > 0
        step, stride = np.zeros((2, len(new)), np.float32)
        moves, double_moves = self._moves(values[new])
        step[new], stride[new] = moves.sum(axis=1), double_moves.sum(axis=1)
        if is_picture:
            changed[new] = np.maximum(PROBES * (moves != 0).mean(axis=1), 1)
            # It is never meant to rest.
            changed[new & (frames > 0)] = PROBES
        return Changes(changed, step, stride, frames > 1, same_keyframe)

    def _changed(self, batch: Batch) -> NDArray[np.uint8]:
        offsets, sizes = batch.rows[:, OFFSET], batch.rows[:, SIZE]
        before, probed = self._probed[-1:], _probe(batch)
        identities = np.stack([sizes, np.zeros_like(sizes)], axis=1)
        for row in np.flatnonzero(sizes > PROBES).tolist():
            identities[row, 1] = crc32c(batch.data[offsets[row] : offsets[row] + sizes[row]])
        other = (identities != np.concatenate([self._identity, identities[:-1]])).any(axis=1)
        counts = (probed != np.concatenate([before, probed[:-1]])).sum(axis=1, dtype=np.uint8)
        self._probed, self._identity = probed, identities[-1:]
        return np.asarray(np.maximum(counts, other))

    def _pictures(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        """Their values (NaN if undecodable), frames of the test pattern, and `same_keyframe`."""
        frames, same_keyframe = np.zeros(len(batch.rows)), np.zeros(len(batch.rows), bool)
        values = np.full((len(frames), GRID * GRID), np.nan)
        for row, sample in enumerate(self._unpacker.samples(batch)):
            try:
                picture = sample.array()
            except DecodeError:
                continue
            rows, columns = ((np.arange(GRID) * side // GRID) for side in picture.shape[:2])
            points = picture[rows[:, None], columns].reshape(GRID * GRID, -1)
            values[row] = _bounded(points).mean(axis=1)
            frames[row] = frames_in(picture)
            if sample.flags & Flag.KEYFRAME and batch.channel.encoding in VIDEO:
                before, self._keyframe = self._keyframe, crc32c(picture.reshape(-1).data)
                same_keyframe[row] = before == self._keyframe
        return values, frames, same_keyframe

    def _moves(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """From the row before, and from the one before that. NaN where there is none."""
        if self._values.shape[1] != values.shape[1]:
            self._values = np.full((2, values.shape[1]), np.nan, np.float32)
        series = np.concatenate([self._values, values])
        self._values = series[-2:].copy()
        return np.abs(series[2:] - series[1:-1]), np.abs(series[2:] - series[:-2])


def _has_content(channel: Channel) -> bool:
    """Whether its messages hold a sensor's data, which stays the same under a new header."""
    return wraps(channel) and not holds_packets(channel)


def _contents(messages: Iterator[Sample]) -> Iterator[Batch]:
    """A batch for each run of one layout. A message that cannot be decoded stays as it is."""

    def content(message: Sample) -> Sample:
        with suppress(Error):
            return message.native()
        return message

    for _, run in groupby(map(content, messages), lambda sample: sample.decoder):
        rows = new_rows(len(samples := list(run)))
        yield Batch(samples[0].info, rows, place_payloads(rows, [s.payload for s in samples]))


def _bounded(values: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        numbers = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
    return np.asarray(numbers.clip(-_LARGEST, _LARGEST))


def _probe(batch: Batch) -> NDArray[np.uint8]:
    """All bytes of a short payload, and evenly spaced ones of a long one."""
    offsets, sizes = batch.rows[:, OFFSET], batch.rows[:, SIZE]
    data, probed = np.frombuffer(batch.data, np.uint8), np.zeros((len(sizes), PROBES), np.uint8)
    if (size := int(sizes.max())) <= PROBES and (sizes == size).all():
        probed[:, :size] = np.frombuffer(batch.payloads(), np.uint8).reshape(len(sizes), size)
    elif size:
        # An odd step keeps the probes off the same byte of each number.
        places = np.arange(PROBES) * np.maximum((sizes // PROBES - 1) | 1, 1)[:, None]
        inside = places < sizes[:, None]
        probed[inside] = data[(offsets[:, None] + places)[inside]]
    return probed


def _mean_records(batch: Batch) -> NDArray[np.float64]:
    """Of each sample, so that a cloud has a few values however many points it has."""
    dtype = batch.channel.dtype
    assert dtype is not None
    counts = batch.rows[:, SIZE] // dtype.itemsize
    with np.errstate(invalid="ignore"):
        numbers = _bounded(structured_to_unstructured(np.frombuffer(batch.payloads(), dtype)))
    if (counts == 1).all():
        return numbers
    means, filled = np.zeros((len(counts), numbers.shape[1])), counts > 0
    if filled.any():
        starts = (counts.cumsum() - counts)[filled]
        means[filled] = np.add.reduceat(numbers, starts) / counts[filled, None]
    return means
