"""Where two samples differ: the first field, with both values."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import PICTURES
from sensorloop.errors import DecodeError
from sensorloop.layouts import holds_frames
from sensorloop.messages.plain import MAX_DEPTH, plain
from sensorloop.payload import pixels_of
from sensorloop.query.tolerances import IGNORED, Tolerances, indices
from sensorloop.sample import Sample

SHOWN_ITEMS = 16
ABSENT = "absent"


class Unequal(NamedTuple):
    field: str
    a: Any
    b: Any


@lru_cache(maxsize=256)
def alike(a: Channel, b: Channel) -> bool:
    """Whether the same bytes mean the same in both."""
    meaning = ["encoding", "byte_order", "dtype", "tensor", "width", "height", "stride"]
    meaning += ["pixel_format", "color_matrix", "color_range", "palette"]
    if a.dtype is None and a.encoding != "json" and a.schema and b.schema:
        a, b = (replace(c, schema=c.schema and c.schema._replace(data=b"")) for c in (a, b))
        meaning.append("schema")
    return all(getattr(a, name) == getattr(b, name) for name in meaning)


class Judge:
    """Of one channel."""

    def __init__(self, name: str, tolerances: Tolerances) -> None:
        self._name, self._tolerances = name, tolerances

    def samples(self, a: Sample, b: Sample) -> Unequal | None:
        """The first field that differs."""
        try:
            return next(self._contents(a, b), None)
        except DecodeError as error:
            x, y = _decodes(a, error), _decodes(b, error)
            same = x == y and alike(a.info, b.info) and a.payload == b.payload
            return None if same else Unequal("payload", x, y)

    def _contents(self, a: Sample, b: Sample) -> Iterator[Unequal]:
        if (a.info.dtype is None) != (b.info.dtype is None):
            # Points or readings, and the same inside a message.
            a, b = a.native(), b.native()
        if a.info.encoding in PICTURES or b.info.encoding in PICTURES:
            yield from self._pictures(*_pixels(a.native(), b.native()))
        elif a.info.dtype is not None and b.info.dtype is not None:
            frames = holds_frames(a.info) and holds_frames(b.info)
            yield from self._frames(a, b) if frames else self._records(a.array(), b.array())
        elif any(values := (_named(a), _named(b))) or a.info.encoding in ("json", "protobuf"):
            yield from self._messages(a, b, *values)
        elif a.info.encoding != b.info.encoding:
            yield Unequal("encoding", a.info.encoding, b.info.encoding)
        elif a.info.tensor and b.info.tensor:
            yield from self._values("tensor", a.array(), b.array())
        else:
            yield from self._values("payload", bytes(a.payload), bytes(b.payload))

    def _messages(
        self, a: Sample, b: Sample, x: dict[str, Any], y: dict[str, Any]
    ) -> Iterator[Unequal]:
        # The bytes of a picture or a cloud are no numbers to which a tolerance could apply.
        if "data" in x and "data" in y and self._allowed("data") is not IGNORED:
            inner = a.native(), b.native()
            if inner[0] is not a and inner[1] is not b:
                del x["data"], y["data"]
                yield from self._contents(*inner)
        yield from self._values("", x, y)
        if a.info.encoding == b.info.encoding == "protobuf":
            sizes = _unknown_bytes(a), _unknown_bytes(b)
            if any(sizes) and x == y and self._allowed("unknown_fields") is not IGNORED:
                yield Unequal("unknown_fields", *(f"{size} bytes" for size in sizes))

    def _records(self, a: NDArray[Any], b: NDArray[Any]) -> Iterator[Unequal]:
        if len(a) != len(b):
            yield Unequal("records", len(a), len(b))
            return
        for name in dict.fromkeys([*(a.dtype.names or ()), *(b.dtype.names or ())]):
            x, y = (r[name] if name in (r.dtype.names or ()) else None for r in (a, b))
            if x is None or y is None or x.shape != y.shape or len(a) == 1:
                x, y = (v if v is None or not len(v) else v[0, ...] for v in (x, y))
                yield from self._values(name, x, y)
            elif (beyond := self._tolerances.beyond(self._name, name, x, y, axes=1)).any():
                record, *index = at = np.unravel_index(beyond.argmax(), beyond.shape)
                yield Unequal(f"[{record}].{name}{indices(index)}", plain(x[at]), plain(y[at]))

    def _frames(self, a: Sample, b: Sample) -> Iterator[Unequal]:
        """By their signals where one of those differs, and else by the bytes that count."""
        if len(a.array()) != 1 or len(b.array()) != 1:
            yield from self._records(a.array(), b.array())
            return
        x, y = a.values(), b.values()
        signals = [name for name in x if name in y and "." in name]
        explained = any(not _near(x[name], y[name], 0, 0) for name in signals)
        own = [
            {name: v[name] for name in v if "." not in name or name in signals}
            | {"data": b"" if explained else v["data"].tobytes()[: v["length"]]}
            for v in (x, y)
        ]
        for name in "id", "length":
            if self._allowed(name) is not IGNORED and x[name] != y[name]:
                yield Unequal(name, x[name], y[name])
        yield from self._values("", own[0], own[1])

    def _pictures(self, a: NDArray[Any], b: NDArray[Any]) -> Iterator[Unequal]:
        least = self._tolerances.min_psnr
        if self._allowed("pixel") is IGNORED:
            return
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            yield Unequal("picture", *(f"{p.dtype.name} {list(p.shape)}" for p in (a, b)))
        elif least is None or a.dtype.kind != "u":
            yield from self._values("pixel", a, b)
        else:
            import cv2

            if (psnr := cv2.PSNR(a, b, np.iinfo(a.dtype).max)) < least:
                yield Unequal("psnr", f"at least {least:g} dB", f"{psnr:.2f} dB")

    def _values(self, field: str, a: Any, b: Any, depth: int = 0) -> Iterator[Unequal]:
        if depth > MAX_DEPTH:
            raise DecodeError(f"a value is nested more than {MAX_DEPTH} deep")
        if type(a) in (int, float, str) and type(b) is type(a) and a == b:
            return
        if field and (allowed := self._allowed(field)) is IGNORED:
            return
        if isinstance(a, dict) and isinstance(b, dict):
            for name in a | b:
                inner = f"{field}.{name}" if field else name
                if name in a and name in b:
                    yield from self._values(inner, a[name], b[name], depth + 1)
                elif self._allowed(inner) is not IGNORED:
                    yield Unequal(inner, *(_shown(v.get(name, ABSENT)) for v in (a, b)))
        elif isinstance(a, list) and isinstance(b, list):
            if len(a) != len(b):
                yield Unequal(f"len({field})", len(a), len(b))
            for index, (x, y) in enumerate(zip(a, b, strict=False)):
                yield from self._values(f"{field}[{index}]", x, y, depth + 1)
        elif isinstance(a, bytes) and isinstance(b, bytes):
            x, y = np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8)
            yield from self._arrays(field, x, y, exact=True)
        elif isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            yield from self._arrays(field, a, b)
        elif type(a) in (int, float) and type(b) in (int, float):
            if not _near(a, b, allowed, self._tolerances.relative):
                yield Unequal(field, _shown(a), _shown(b))
        elif type(a) is not type(b) or a != b:
            yield Unequal(field, _shown(a), _shown(b))

    def _arrays(
        self, field: str, a: NDArray[Any], b: NDArray[Any], exact: bool = False
    ) -> Iterator[Unequal]:
        if a.shape != b.shape:
            yield Unequal(
                f"len({field})", *(len(v) if v.ndim == 1 else list(v.shape) for v in (a, b))
            )
        elif (beyond := self._tolerances.beyond(self._name, field, a, b, 0, exact)).any():
            at = np.unravel_index(beyond.argmax(), beyond.shape)
            yield Unequal(field + indices(at), _shown(a[at]), _shown(b[at]))

    def _allowed(self, field: str) -> Any:
        return self._tolerances.of(self._name, field)


def _named(sample: Sample) -> dict[str, Any]:
    if sample.info.encoding != "json":
        return sample.values()
    message = sample.message()
    return message if isinstance(message, dict) else {"value": message}


def _unknown_bytes(sample: Sample) -> int:
    message = sample.message()
    size: int = message.ByteSize()
    message.DiscardUnknownFields()
    return size - int(message.ByteSize())


def _pixels(a: Sample, b: Sample) -> tuple[NDArray[Any], NDArray[Any]]:
    """As they are stored, where the conversion to BGR would hide a difference."""
    if a.info.encoding == b.info.encoding and a.info.encoding in ("nv12", "bgra8"):
        return pixels_of(a.info, a.payload), pixels_of(b.info, b.payload)
    return a.array(), b.array()


def _near(a: float, b: float, absolute: float, relative: float) -> bool:
    if a == b or (a != a and b != b):
        return True
    try:
        return abs(a - b) <= absolute + relative * abs(a) and abs(a - b) < math.inf
    except OverflowError:
        return False


def _shown(value: Any) -> Any:
    if isinstance(value, np.float32 | np.float16):
        value = float(str(value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return plain(value, SHOWN_ITEMS)


def _decodes(sample: Sample, error: DecodeError) -> str:
    try:
        sample.array(), sample.values()
    except DecodeError:
        return f"cannot be decoded: {error}"
    return f"{len(sample.payload)} bytes"
