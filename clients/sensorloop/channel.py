"""Channels: what a stream of samples is, and how its payloads are laid out."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import translate
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from sensorloop.encodings import (
    BAYER,
    ENCODINGS,
    MAX_IMAGE_SIDE,
    MAX_PAYLOAD_BYTES,
    PICTURES,
    PIXEL_FORMATS,
    VIDEO,
)
from sensorloop.errors import Error, InvalidError, LimitError
from sensorloop.v1 import channel_pb2 as pb

MAX_NAME_LENGTH = 255
MAX_DESCRIPTION_BYTES = 1 << 20
MAX_TENSOR_AXES = 8
REPLAY_PREFIX = "replay_prefix"
"""In the metadata of a channel that is replayed under a prefix: that prefix."""
# In the order of their numbers in channel.proto, from 1.
KINDS = ("camera", "lidar", "radar", "imu", "gnss", "can", "osi", "other")
CLOCKS = ("simulation", "gps", "ptp", "internal")
BYTE_ORDERS = ("little", "big")
FIELD_TYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
)


class Calibration(NamedTuple):
    """A sensor's pose on the vehicle (m, degrees) and its lens; channel.proto has the frames."""

    position: Sequence[float] = ()
    orientation_deg: Sequence[float] = ()
    intrinsics: Sequence[float] = ()
    distortion_model: str = ""
    distortion: Sequence[float] = ()


class Schema(NamedTuple):
    """The type of a protobuf, JSON or ROS payload."""

    name: str
    encoding: str = ""
    data: bytes = b""


class Tensor(NamedTuple):
    """The type of a tensor's numbers, such as "float32", and its shape, last axis fastest."""

    type: str
    shape: Sequence[int]


@dataclass(frozen=True)
class Channel:
    """A named stream of samples. An instance is always valid; channel.proto explains each field."""

    name: str
    encoding: str
    kind: str = ""
    clock: str = "internal"
    clock_accuracy_ns: int = 0
    byte_order: str = "little"
    rate_hz: float = 0.0
    simulated: bool = False
    latched: bool = False
    width: int = 0
    height: int = 0
    stride: int = 0
    pixel_format: str = ""
    color_matrix: str = ""
    color_range: str = ""
    palette: bytes = field(default=b"", repr=False)
    bit_depth: int = 0
    black_level: int = 0
    white_level: int = 0
    dtype: np.dtype[Any] | None = None
    tensor: Tensor | None = None
    calibration: Calibration | None = None
    schema: Schema | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    source: str = ""

    def __post_init__(self) -> None:
        checked_name(self.name)
        self._choose("encoding", ENCODINGS)
        if not self.kind:
            object.__setattr__(self, "kind", "camera" if self.encoding in PICTURES else "other")
        self._choose("kind", KINDS)
        self._choose("clock", CLOCKS)
        self._choose("byte_order", BYTE_ORDERS)
        video = self.encoding in VIDEO
        self._choose("color_matrix", ("", "bt601", "bt709", "identity" if video else ""))
        self._choose("color_range", ("", "limited", "full"))
        formats = (
            tuple(PIXEL_FORMATS) if self.encoding == "zstd" else ("", "mono8" if video else "")
        )
        self._choose("pixel_format", formats)
        try:
            object.__setattr__(self, "palette", bytes(self.palette))
            self._check_records()
            self._check_tensor()
            self._check_calibration()
            size = self.to_proto().ByteSize()
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise error if isinstance(error, Error) else self._invalid(str(error)) from None
        if size > MAX_DESCRIPTION_BYTES:
            raise LimitError(
                f"{self.name}: its description has {size} bytes; "
                f"the limit is {MAX_DESCRIPTION_BYTES}"
            )
        if not 0 <= self.rate_hz < math.inf:
            raise self._invalid(f"rate_hz is {self.rate_hz}")
        if len(self.palette) % 3:
            raise self._invalid("a palette has three bytes for each colour")
        if self.plain_format:
            self._check_picture()
        self._check_levels()

    def __hash__(self) -> int:
        """Few share a name, and hashing every field would be most of a selection's time."""
        return hash(self.name)

    @classmethod
    def of(cls, channel: "str | Channel", **fields: Any) -> "Channel":
        """A channel from a name or another channel, and fields given by keyword."""
        try:
            if isinstance(channel, Channel):
                return replace(channel, **fields) if fields else channel
            return cls(channel, **fields)
        except TypeError as error:
            cause = str(error).removeprefix("Channel.__init__() ")
            raise InvalidError(f"{getattr(channel, 'name', channel)}: {cause}") from None

    @property
    def plain_format(self) -> str:
        """The pixel format of a plain or zstd picture; empty for anything else."""
        if self.encoding == "zstd":
            return self.pixel_format
        return self.encoding if self.encoding in PIXEL_FORMATS else ""

    @cached_property
    def pixel_dtype(self) -> np.dtype[Any]:
        """The type of one number in a plain picture or a tensor, in the declared byte order."""
        name = self.tensor.type if self.tensor else PIXEL_FORMATS[self.plain_format].dtype
        return self._ordered(np.dtype(name))

    @cached_property
    def pixel_shape(self) -> tuple[int, ...]:
        """The shape of a plain picture or a tensor as it is stored, without row padding."""
        if self.tensor:
            return tuple(self.tensor.shape)
        _, components, rows, columns = PIXEL_FORMATS[self.plain_format]
        shape = (int(self.height * rows), int(self.width * columns))
        return shape if components == 1 else (*shape, components)

    @cached_property
    def row_bytes(self) -> int:
        """The pixels of one row of a picture of `plain_format`."""
        return math.prod(self.pixel_shape[1:]) * self.pixel_dtype.itemsize

    @cached_property
    def picture_bytes(self) -> int:
        """A whole picture of `plain_format`, row padding included."""
        return self.pixel_shape[0] * (self.stride or self.row_bytes)

    @cached_property
    def sample_bytes(self) -> int:
        """The size that every payload has, or 0 where it varies."""
        return self.picture_bytes if self.encoding in PIXEL_FORMATS or self.tensor else 0

    @cached_property
    def levels(self) -> tuple[int, int]:
        """What a Bayer pixel reads in the dark, and when it is saturated."""
        bits = self.bit_depth or BAYER[self.plain_format].bits
        return self.black_level, self.white_level or (1 << bits) - 1

    @property
    def frame_name(self) -> str:
        """Such as "1920x1080 bgr8 frame", for messages."""
        return "tensor" if self.tensor else f"{self.width}x{self.height} {self.encoding} frame"

    def check_size(self, size: int) -> None:
        """Raises unless a payload of `size` bytes can be one of this channel's."""
        if size > MAX_PAYLOAD_BYTES:
            raise LimitError(
                f"{self.name}: a payload of {size} bytes is over the limit of {MAX_PAYLOAD_BYTES}"
            )
        if self.sample_bytes and size != self.sample_bytes:
            raise self._invalid(f"a {self.frame_name} has {self.sample_bytes} bytes, not {size}")
        if size < 0 or (self.dtype is not None and size % self.dtype.itemsize):
            unit = f"{self.dtype.itemsize}-byte records" if self.dtype is not None else "bytes"
            raise self._invalid(f"{size} bytes are not a whole number of {unit}")

    def to_proto(self) -> pb.Channel:
        message = pb.Channel(
            name=self.name,
            encoding=self.encoding,
            kind=f"KIND_{self.kind.upper()}",  # type: ignore[arg-type]
            clock=f"CLOCK_{self.clock.upper()}",  # type: ignore[arg-type]
            clock_accuracy_ns=self.clock_accuracy_ns,
            byte_order=f"BYTE_ORDER_{self.byte_order.upper()}",  # type: ignore[arg-type]
            rate_hz=self.rate_hz,
            simulated=self.simulated,
            latched=self.latched,
            image=pb.ImageLayout(**{name: getattr(self, name) for name in _IMAGE_FIELDS}),
            tensor=self.tensor and pb.TensorLayout(**self.tensor._asdict()),
            calibration=self.calibration and pb.Calibration(**self.calibration._asdict()),
            schema=self.schema and pb.Schema(**self.schema._asdict()),
            metadata=self.metadata,
            source=self.source,
        )
        if not message.image.ByteSize():
            message.ClearField("image")
        if self.dtype is not None:
            message.record.size = self.dtype.itemsize
            for name, (member, offset, *_) in (self.dtype.fields or {}).items():
                message.record.fields.add(
                    name=name, type=member.base.name, offset=offset, shape=member.shape
                )
        return message

    @classmethod
    def from_proto(cls, message: pb.Channel) -> Self:
        def word(words: Sequence[str], number: int, default: str) -> str:
            return dict(enumerate(words, 1)).get(number, default)

        def members(part: Any, names: Sequence[str]) -> dict[str, Any]:
            return {name: getattr(part, name) for name in names}

        has = message.HasField
        return cls(
            name=message.name,
            encoding=message.encoding,
            kind=word(KINDS, message.kind, "other"),
            clock=word(CLOCKS, message.clock, "internal"),
            clock_accuracy_ns=message.clock_accuracy_ns,
            byte_order=word(BYTE_ORDERS, message.byte_order, "little"),
            rate_hz=message.rate_hz,
            simulated=message.simulated,
            latched=message.latched,
            **members(message.image, _IMAGE_FIELDS),
            dtype=_record_dtype(message) if has("record") else None,
            tensor=Tensor(**members(message.tensor, Tensor._fields)) if has("tensor") else None,
            calibration=Calibration(**members(message.calibration, Calibration._fields))
            if has("calibration")
            else None,
            schema=Schema(**members(message.schema, Schema._fields)) if has("schema") else None,
            metadata=dict(message.metadata),
            source=message.source,
        )

    def _invalid(self, cause: str) -> InvalidError:
        return InvalidError(f"{self.name}: {cause}")

    def _choose(self, name: str, choices: Sequence[str]) -> None:
        if (value := getattr(self, name)) not in choices:
            known = ", ".join(filter(None, choices))
            hint = f"choose from {known}" if known else "it takes none"
            raise self._invalid(f"unknown {name} {value!r}; {hint}")

    def _ordered(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype.newbyteorder("<" if self.byte_order == "little" else ">")

    def _check_picture(self) -> None:
        if not (0 < self.width <= MAX_IMAGE_SIDE and 0 < self.height <= MAX_IMAGE_SIDE):
            raise self._invalid(
                f"{self.encoding} needs a width and a height from 1 to {MAX_IMAGE_SIDE}, "
                f"not {self.width}x{self.height}"
            )
        layout = self.plain_format
        if (layout == "nv12" or layout in BAYER) and (self.width % 2 or self.height % 2):
            raise self._invalid(f"{layout} needs an even size, not {self.width}x{self.height}")
        if self.width * PIXEL_FORMATS[layout].columns % 1:
            raise self._invalid(f"{layout} needs a width that 4 divides, not {self.width}")
        if 0 < self.stride < self.row_bytes:
            raise self._invalid(f"a stride of {self.stride} is less than a row's {self.row_bytes}")
        if self.picture_bytes > MAX_PAYLOAD_BYTES:
            raise LimitError(
                f"{self.name}: a frame of {self.picture_bytes} bytes is over the limit of "
                f"{MAX_PAYLOAD_BYTES}"
            )

    def _check_levels(self) -> None:
        if self.plain_format not in BAYER:
            if self.bit_depth or self.black_level or self.white_level:
                raise self._invalid("bit_depth, black_level and white_level are for Bayer pictures")
            return
        stored = BAYER[self.plain_format].bits
        if self.bit_depth and not 8 <= self.bit_depth <= stored:
            raise self._invalid(f"bit_depth is from 8 to {stored}, not {self.bit_depth}")
        (black, white), top = self.levels, (1 << (self.bit_depth or stored)) - 1
        if not black < white <= top:
            raise self._invalid(
                f"black_level {black} has to be below white_level {white}, and that at most {top}"
            )

    def _check_tensor(self) -> None:
        if (self.encoding == "tensor") != (self.tensor is not None):
            raise self._invalid("the encoding 'tensor' and tensor=Tensor(type, shape) go together")
        if self.tensor is None:
            return
        name, shape = np.dtype(self.tensor[0]).name, tuple(map(operator.index, self.tensor[1]))
        if name not in FIELD_TYPES or self.stride:
            raise self._invalid(f"a tensor holds plain numbers without padding, not {name}")
        if not 0 < len(shape) <= MAX_TENSOR_AXES or min(shape) < 1:
            raise self._invalid(f"a tensor has 1 to {MAX_TENSOR_AXES} axes, none of them empty")
        object.__setattr__(self, "tensor", Tensor(name, shape))
        self.check_size(self.sample_bytes)

    def _check_records(self) -> None:
        if (self.encoding == "struct") != (self.dtype is not None):
            raise self._invalid("the encoding 'struct' and a dtype go together")
        if self.dtype is None:
            return
        dtype = np.dtype(self.dtype)
        members = [dtype[name].base for name in dtype.names or ()]
        if not dtype.itemsize or not members or any(m.name not in FIELD_TYPES for m in members):
            raise self._invalid(f"dtype must have named fields of plain numbers, not {dtype}")
        if dtype != self._ordered(dtype) and not dtype.isnative:
            raise self._invalid(f"dtype {dtype} contradicts byte_order={self.byte_order!r}")
        object.__setattr__(self, "dtype", self._ordered(dtype))

    def _check_calibration(self) -> None:
        if self.calibration is None:
            return
        members = self.calibration._asdict()
        for name, length in ("position", 3), ("orientation_deg", 3), ("intrinsics", 4):
            if len(members[name]) not in (0, length):
                raise self._invalid(f"{name} needs {length} numbers, not {len(members[name])}")
        plain = (v if isinstance(v, str) else tuple(map(float, v)) for v in members.values())
        object.__setattr__(self, "calibration", Calibration._make(plain))


_IMAGE_FIELDS = tuple(pb.ImageLayout.DESCRIPTOR.fields_by_name)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether one of the shell patterns fits `name`; `*` also matches `/`."""
    return _expression(tuple(patterns)).match(name) is not None


@lru_cache(maxsize=1024)
def _expression(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)) or "(?!)")


def has_wildcard(pattern: str) -> bool:
    return not set(pattern).isdisjoint("*?[")


def as_patterns(patterns: Iterable[str | Iterable[str]]) -> list[str]:
    """Patterns given one by one or in lists; none at all stands for every channel."""
    flat = [p for item in patterns for p in (item if _is_several(item) else [item])]
    for pattern in flat:
        if not _is_name_like(pattern):
            raise InvalidError(
                f"a pattern has 1 to {MAX_NAME_LENGTH} printable characters, not {pattern!r:.300}"
            )
    return [str(pattern) for pattern in flat] or ["*"]


def _is_several(item: object) -> bool:
    return isinstance(item, Iterable) and not isinstance(item, str | bytes)


def _is_name_like(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()


def checked_name(name: str) -> str:
    """`name`, if it can be a channel's name or a part of one. A pattern cannot."""
    if not _is_name_like(name) or has_wildcard(name):
        raise InvalidError(
            f"{name!r:.300} is no channel name: it needs 1 to {MAX_NAME_LENGTH} printable "
            "characters, none of them * ? or ["
        )
    return name


def _record_dtype(message: pb.Channel) -> np.dtype[Any]:
    fields = message.record.fields
    try:
        if unknown := [f.type for f in fields if f.type not in FIELD_TYPES]:
            raise ValueError(f"unknown type {unknown[0]!r}")
        return np.dtype(
            {
                "names": [f.name for f in fields],
                "formats": [np.dtype((f.type, tuple(f.shape))) for f in fields],
                "offsets": [f.offset for f in fields],
                "itemsize": message.record.size,
            }
        )
    except (ValueError, OverflowError) as error:
        raise InvalidError(f"{message.name}: bad record layout: {error}") from None
