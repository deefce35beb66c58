"""Which of many pairs of samples differ, found with no Python for each."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from sensorloop.batch import EXPOSURE, FLAGS, SEQUENCE, SIZE, Batch
from sensorloop.errors import DecodeError
from sensorloop.layouts import holds_frames
from sensorloop.messages.decoder import RosDecoder, decoder_of
from sensorloop.messages.table import Columns
from sensorloop.messages.tables import tables
from sensorloop.query.contents import Unequal, alike
from sensorloop.query.fields import Mask
from sensorloop.query.sources import payloads_of
from sensorloop.query.tolerances import IGNORED, Tolerances
from sensorloop.sample import Flag

# What fits the processor's cache.
STEP_BYTES = 1 << 18
_STAMPS = {
    "sequence": (SEQUENCE, -1),
    "exposure_ns": (EXPOSURE, -1),
    "invalid": (FLAGS, int(Flag.INVALID)),
}


def other_stamps(a: Batch, b: Batch, tolerances: Tolerances) -> Iterator[tuple[Mask, Unequal]]:
    """For each stamp that differs anywhere: where, and how in the first such sample."""
    for name, (column, bits) in _STAMPS.items():
        x, y, field = a.rows[:, column], b.rows[:, column], f"sample.{name}"
        if (x == y).all() or tolerances.of(a.channel.name, field) is IGNORED:
            continue
        if (unequal := (x ^ y) & bits != 0).any():
            values = (each.item(unequal.argmax()) & bits for each in (x, y))
            yield unequal, Unequal(field, *(v if bits < 0 else bool(v) for v in values))


def all_the_same(a: Batch, b: Batch) -> bool:
    sizes = a.rows[:, SIZE]
    if not (alike(a.channel, b.channel) and (sizes == b.rows[:, SIZE]).all()):
        return False
    return _same(a.payloads(), b.payloads())


def other_values(a: Batch, b: Batch, tolerances: Tolerances) -> tuple[Mask, Mask]:
    """The pairs that differ, and those that may: a `Judge` has to look at each of these."""
    different = np.zeros(len(a.rows), bool)
    if (found := _other_records(a, b, tolerances)) is not None:
        return found, different
    suspects = other_bytes(a, b)
    if np.count_nonzero(suspects) > 1 and alike(a.channel, b.channel):
        with suppress(DecodeError):
            rows = np.flatnonzero(suspects)
            if sifted := _other_messages(a.take(rows), b.take(rows), tolerances):
                different[rows], suspects[rows] = sifted
    return different, suspects


def other_bytes(a: Batch, b: Batch) -> Mask:
    sizes = a.rows[:, SIZE]
    if not alike(a.channel, b.channel):
        return np.ones(len(sizes), bool)
    unequal: Mask = sizes != b.rows[:, SIZE]
    if sizes.mean() > 4096:
        pairs = zip(payloads_of(a), payloads_of(b), strict=True)
        return np.array([len(x) != len(y) or not _same(x, y) for x, y in pairs])
    if unequal.any():
        a, b, sizes = a.take(~unequal), b.take(~unequal), sizes[~unequal]
    first, second = a.payloads(), b.payloads()
    if not _same(first, second):
        bytewise = np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8)
        rows = np.flatnonzero(~unequal)[sizes > 0]
        unequal[rows] = np.logical_or.reduceat(bytewise, (np.cumsum(sizes) - sizes)[sizes > 0])
    return unequal


def _same(a: memoryview, b: memoryview) -> bool:
    x, y = np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8)
    steps = range(0, len(x), STEP_BYTES)
    return all((x[at : at + STEP_BYTES] == y[at : at + STEP_BYTES]).all() for at in steps)


def _other_records(a: Batch, b: Batch, tolerances: Tolerances) -> Mask | None:
    one, other = a.channel.dtype, b.channel.dtype
    if one is None or other is None or holds_frames(a.channel):
        return None
    sizes = a.rows[:, SIZE]
    shapes = [{name: kind[name].shape for name in kind.names or ()} for kind in (one, other)]
    if shapes[0] != shapes[1] or (sizes * other.itemsize != b.rows[:, SIZE] * one.itemsize).any():
        return None
    x, y = np.frombuffer(a.payloads(), one), np.frombuffer(b.payloads(), other)
    columns = ({name: records[name] for name in shapes[0]} for records in (x, y))
    rows = np.flatnonzero(_other_numbers(a.channel.name, len(x), tolerances, *columns))
    samples = np.zeros(len(sizes), bool)
    if len(rows):
        samples[np.searchsorted(np.cumsum(sizes), rows * one.itemsize, "right")] = True
    return samples


def _other_messages(a: Batch, b: Batch, tolerances: Tolerances) -> tuple[Mask, Mask] | None:
    """Of ROS. Lists are left to the judge, and with them the pictures and clouds in them."""
    name, count = a.channel.name, len(a.rows)
    if not isinstance(decoder_of(a.channel), RosDecoder) or a.channel.schema != b.channel.schema:
        return None
    x, y = ({n: c for table in tables(each) for n, c in table.columns.items()} for each in (a, b))
    loose = [field for field in x if object in (x[field].dtype, y[field].dtype)]
    doubtful = np.zeros(count, bool)
    for field in loose:
        p, q = x.pop(field), y.pop(field)
        if tolerances.of(name, field) is not IGNORED:
            doubtful |= p != q if isinstance(p[0], str) else True
    different = _other_numbers(name, count, tolerances, x, y)
    return different, doubtful & ~different


def _other_numbers(name: str, rows: int, tolerances: Tolerances, a: Columns, b: Columns) -> Mask:
    unequal = np.zeros(rows, bool)
    for field in a:
        if (beyond := tolerances.beyond(name, field, a[field], b[field], axes=1)).any():
            unequal |= beyond.reshape(rows, -1).any(axis=1)
    return unequal
