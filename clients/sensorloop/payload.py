"""Between users' arrays and payload bytes, by a channel's declared layout."""

import mmap
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sensorloop.batch import Ints
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError

Payload: TypeAlias = "bytes | bytearray | memoryview | mmap.mmap | NDArray[Any]"


def view_of(channel: Channel, data: memoryview) -> NDArray[Any]:
    """A plain payload as the array that it holds, without a copy."""
    if channel.sample_bytes:
        return pixels_of(channel, data)
    return np.frombuffer(data, np.uint8 if channel.dtype is None else channel.dtype)


def pixels_of(channel: Channel, data: memoryview) -> NDArray[Any]:
    """The pixels of a picture in `channel.plain_format`, without a copy or the rows' padding."""
    rows = np.frombuffer(data, np.uint8).reshape(channel.pixel_shape[0], -1)
    return rows[:, : channel.row_bytes].view(channel.pixel_dtype).reshape(channel.pixel_shape)


def as_pixels(channel: Channel, frame: Payload) -> NDArray[Any]:
    """A plain picture, given as an array or as its payload, in the declared shape and type."""
    if not isinstance(frame, np.ndarray) or _is_bytes(frame):
        data = as_bytes(channel, frame)
        channel.check_size(len(data))
        return pixels_of(channel, data)
    shape, dtype = channel.pixel_shape, channel.pixel_dtype
    if frame.shape not in (shape, (*shape, 1)) or frame.dtype.type != dtype.type:
        raise InvalidError(
            f"{channel.name}: a {channel.frame_name} is "
            f"{dtype.name} of shape {shape}, not {frame.dtype.name} of shape {frame.shape}"
        )
    return frame.astype(dtype, copy=False).reshape(shape)


def as_bytes(channel: Channel, payload: Payload) -> memoryview:
    """The bytes of one payload. An array has to fit the channel's layout, if it declares one."""
    if isinstance(payload, np.ndarray | np.generic):
        return _bytes_of(_laid_out(channel, np.asarray(payload)))
    try:
        view = memoryview(payload)
    except TypeError:
        kind = type(payload).__name__
        raise InvalidError(f"{channel.name}: a payload is bytes or an array, not {kind}") from None
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def as_table(
    channel: Channel, payloads: NDArray[Any] | Sequence[Payload]
) -> tuple[Ints, memoryview]:
    """The sizes of many payloads, and their bytes one after the other."""
    if isinstance(payloads, np.ndarray) and not channel.sample_bytes:
        if payloads.ndim < (1 if payloads.dtype.names or payloads.dtype.kind in "SV" else 2):
            raise InvalidError(f"{channel.name}: send_many needs a row for each sample")
        data = as_bytes(channel, payloads)
        sizes = [len(data) // len(payloads)] if len(payloads) else []
        column = np.repeat(np.array(sizes, np.int64), len(payloads))
    elif isinstance(payloads, Sequence | np.ndarray) and not isinstance(payloads, bytes | str):
        items = [p if type(p) is bytes else as_bytes(channel, p) for p in payloads]
        sizes = list(map(len, items))
        data, column = memoryview(b"".join(items)), np.array(sizes, np.int64)
    else:
        kind = type(payloads).__name__
        raise InvalidError(f"{channel.name}: send_many takes an array or a list, not {kind}")
    for size in set(sizes):
        channel.check_size(size)
    return column, data


def as_column(
    channel: Channel, name: str, values: ArrayLike, count: int, or_one: bool = False
) -> NDArray[np.integer[Any]]:
    """`count` integers. Floats are refused, as they cannot hold a time in nanoseconds."""
    try:
        column = np.asarray(values)
    except ValueError:
        raise InvalidError(f"{channel.name}: {name} has to be a flat list of integers") from None
    if column.shape != (count,) and not (or_one and column.ndim == 0):
        raise InvalidError(f"{channel.name}: {count} samples, but {name} has shape {column.shape}")
    kind = column.dtype.kind
    if column.size and kind != "i" and (kind != "u" or column.max() > np.iinfo(np.int64).max):
        raise InvalidError(f"{channel.name}: {name} must be 64-bit integers, not {column.dtype}")
    return column


def as_time(name: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or not -(1 << 63) <= value < 1 << 63:
        raise InvalidError(f"{name} must be a 64-bit integer of nanoseconds, not {value!r:.60}")
    return int(value)


def _laid_out(channel: Channel, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.hasobject:
        raise InvalidError(f"{channel.name}: an array of Python objects has no bytes to send")
    if channel.dtype is not None:
        return _as_records(channel, channel.dtype, array)
    if not channel.sample_bytes or _is_bytes(array):
        return array
    array = as_pixels(channel, array)
    if channel.stride <= channel.row_bytes:
        return array
    padded = np.zeros(channel.sample_bytes, np.uint8)
    pixels_of(channel, padded.data)[...] = array
    return padded


def _as_records(channel: Channel, dtype: np.dtype[Any], array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == dtype or array.dtype == np.uint8:
        return array
    if array.dtype.names == dtype.names and np.can_cast(array.dtype, dtype, "equiv"):
        records = np.zeros(array.shape, dtype)
        records[...] = array
        return records
    # An N x 4 array of float32 is a fine way to hold points with four float32 fields.
    members = {dtype[name].base for name in dtype.names or ()}
    if (
        members == {array.dtype}
        and array.ndim
        and array.shape[-1] * array.itemsize == dtype.itemsize
    ):
        return array
    raise InvalidError(
        f"{channel.name}: records are {dtype}, not {array.dtype} of shape {array.shape}"
    )


def _is_bytes(array: NDArray[Any]) -> bool:
    return array.ndim == 1 and array.dtype == np.uint8


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
