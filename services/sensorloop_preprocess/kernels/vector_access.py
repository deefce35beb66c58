"""pixels.py's functions for several pixels at once, as LLVM code."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sensorloop_preprocess.kernels import pixels
from sensorloop_preprocess.kernels.lanes import (
    FLOATS,
    SHORTS,
    VALUE,
    WHOLE,
    WORD,
    WORDS,
    Builder,
    Code,
    as_floats,
    call,
    shuffled,
    vector,
)
from sensorloop_preprocess.kernels.pixels import LANES

_BYTE, _LONG, _INDEX = ir.IntType(8), ir.IntType(64), types.int64
_COLOUR, _WHOLE_COLOUR = types.UniTuple(VALUE, 3), types.UniTuple(WHOLE, 3)
# A register, which holds the bytes of four pixels and a few more.
_QUAD = ir.VectorType(_BYTE, 16)


class _Memory:
    """Emits the code that moves numbers between an array and lanes."""

    def __init__(self, context: Any, builder: Builder, kind: Any, value: Code) -> None:
        assert kind.layout == "C"
        self._builder, self._dtype = builder, kind.dtype
        array = context.make_array(kind)(context, builder, value)
        self._data, self._shape = array.data, cgutils.unpack_tuple(builder, array.shape)
        self._components = 3 if kind.ndim == 3 else 1
        self._number = context.get_data_type(kind.dtype)
        self._pixel_bytes = _LONG(self._components * kind.dtype.bitwidth // 8)
        self._is_bgr8 = kind.ndim == 3 and kind.dtype == types.uint8

    def read(self, y: Code, x: Code) -> Code:
        return self._read(self._address(y, x))

    def read_whole(self, y: Code, x: Code) -> Code:
        return self._colour(map(self._wholes, self._apart(self._address(y, x), self._components)))

    def read_anywhere(self, y: Code, x: Code) -> Code:
        """At a border, from a mirrored copy."""
        builder, (height, width, *_) = self._builder, self._shape
        y, spare = _mirrored(builder, y, height), self._spare()
        # A negative x is a large one.
        inside = builder.icmp_unsigned(
            "<", x, call(builder, "usub.sat.i64", _LONG, width, _LONG(LANES - 1))
        )
        with (
            cgutils.if_unlikely(builder, builder.not_(inside)),
            cgutils.for_range(builder, _LONG(LANES)) as loop,
        ):
            source = self._address(y, _mirrored(builder, builder.add(x, loop.index), width))
            cgutils.raw_memcpy(
                builder, self._after(spare, loop.index), source, self._pixel_bytes, 1
            )
        return self._read(builder.select(inside, self._address(y, x), spare))

    def read_shares(self, y: Code, x: Code) -> Code:
        start = self._builder.bitcast(self._address(y, x), _BYTE.as_pointer())
        return cgutils.pack_array(self._builder, list(map(self._wholes, self._apart(start, 4))))

    def gather(self, places: "_Memory", y: Code, x: Code) -> Code:
        builder, black = self._builder, self._spare()
        cgutils.memset(builder, black, self._pixel_bytes, 0)
        addresses = (
            builder.select(
                builder.icmp_signed("==", place, _LONG(pixels.OUTSIDE)),
                black,
                self._after(self._data, place),
            )
            for place in places._places(y, x)
        )
        return self._colour(map(self._floats, self._gathered(addresses)))

    def gather_block(self, places: "_Memory", y: Code, x: Code) -> Code:
        upper = [self._after(self._data, place) for place in places._places(y, x)]
        lower = [self._after(address, self._shape[1]) for address in upper]
        if self._is_bgr8:
            corners = self._pairs(upper, 0) + self._pairs(lower, 2)
        else:
            widened = self._wholes if self._dtype == types.uint8 else self._floats
            corners = [
                self._colour(map(widened, self._gathered(self._after(a, right) for a in row)))
                for row in (upper, lower)
                for right in (0, 1)
            ]
        return cgutils.pack_array(self._builder, corners)

    def read_flat(self, index: Code) -> Code:
        return self._load(self._after(self._data, index), FLOATS)

    def look_up(self, value: Code) -> Code:
        builder = self._builder
        indices = builder.zext(self._rounded(value), WORDS)
        each = (builder.extract_element(indices, WORD(lane)) for lane in range(LANES))
        return self._floats(*self._gathered(self._after(self._data, n) for n in each))

    def write(self, y: Code, x: Code, colour: Code) -> None:
        builder = self._builder
        run, *others = map(self._stored, cgutils.unpack_tuple(builder, colour)[: self._components])
        if others:
            first = shuffled(builder, run, others[0], range(2 * LANES))
            second = shuffled(builder, others[1], others[1], range(2 * LANES))
            lanes = (component * LANES + lane for lane in range(LANES) for component in range(3))
            run = shuffled(builder, first, second, lanes)
        builder.store(run, builder.bitcast(self._address(y, x), run.type.as_pointer()), align=1)

    def _read(self, start: Code) -> Code:
        if not self._is_bgr8:
            return self._colour(map(self._floats, self._apart(start, self._components)))
        low, high = (self._load(self._builder.gep(start, [WORD(n)]), _QUAD) for n in (0, 8))
        return self._colour(self._from_bytes((low, n), (high, 4 + n)) for n in range(3))

    def _places(self, y: Code, x: Code) -> list[Code]:
        start, builder = self._address(y, x), self._builder
        return [builder.sext(builder.load(self._after(start, n)), _LONG) for n in range(LANES)]

    def _apart(self, start: Code, count: int) -> list[Code]:
        """A vector for each of the `count` numbers that a pixel has."""
        run = self._load(start, ir.VectorType(start.type.pointee, LANES * count))
        lanes = range(LANES * count)
        return [shuffled(self._builder, run, run, lanes[first::count]) for first in range(count)]

    def _gathered(self, addresses: Iterable[Code]) -> list[Code]:
        builder, each = self._builder, list(addresses)
        return [
            vector(builder, [builder.load(builder.gep(address, [WORD(n)])) for address in each])
            for n in range(self._components)
        ]

    def _pairs(self, addresses: Sequence[Code], early: int) -> list[Code]:
        """Two pixels from one load of eight bytes, which starts `early` so as to end inside."""
        builder = self._builder
        longs = [self._load(builder.gep(a, [WORD(-early)]), _LONG) for a in addresses]
        registers = [vector(builder, longs[n : n + 2]) for n in range(0, LANES, 2)]
        words = _unzipped(builder, registers[:2], WORD), _unzipped(builder, registers[2:], WORD)
        twos = [
            two
            for pair in zip(*words, strict=True)
            for two in _unzipped(builder, pair, SHORTS.element)
        ]
        each = []
        for pair in twos[:2], twos[2:]:
            even, odd = _unzipped(builder, pair, _BYTE)
            each += [
                self._wholes(shuffled(builder, v, v, range(n, n + 8)))
                for n in (0, 8)
                for v in (even, odd)
            ]
        return [self._colour(each[at : at + 3]) for at in (early, early + 3)]

    def _from_bytes(self, *halves: tuple[Code, int]) -> Code:
        """As `as_floats`, for every third byte of two registers from a first on, by one shuffle."""
        builder, two_to_23 = self._builder, _QUAD([0, 0, 0, 0x4B] * 4)
        low, high = (
            shuffled(
                builder,
                quad,
                two_to_23,
                (16 + n if n % 4 else first + n // 4 * 3 for n in range(16)),
            )
            for quad, first in halves
        )
        biased = builder.bitcast(shuffled(builder, low, high, range(32)), FLOATS)
        return builder.fsub(biased, FLOATS(2.0**23))

    def _wholes(self, numbers: Code) -> Code:
        return self._builder.zext(numbers, SHORTS)

    def _floats(self, numbers: Code) -> Code:
        return numbers if self._dtype == types.float32 else as_floats(self._builder, numbers)

    def _rounded(self, floats: Code) -> Code:
        """In so large a sum the last bits are the whole number."""
        biased = self._builder.fadd(floats, FLOATS(1.5 * 2**23))
        return self._builder.trunc(self._builder.bitcast(biased, WORDS), SHORTS)

    def _stored(self, values: Code) -> Code:
        if self._dtype == types.float32:
            return values
        if values.type == FLOATS:
            values = self._rounded(values)
            for name, limit in (("smax", 0), ("smin", 255)) if self._dtype == types.uint8 else ():
                values = call(self._builder, f"{name}.v{LANES}i16", SHORTS, values, SHORTS(limit))
        return self._builder.trunc(values, ir.VectorType(self._number, LANES))

    def _colour(self, components: Iterable[Code]) -> Code:
        return cgutils.pack_array(self._builder, (list(components) * 3)[:3])

    def _address(self, y: Code, x: Code) -> Code:
        return self._after(self._data, self._builder.add(self._builder.mul(y, self._shape[1]), x))

    def _after(self, start: Code, count: Code) -> Code:
        """The address `count` pixels on."""
        count = _LONG(count) if isinstance(count, int) else count
        return self._builder.gep(start, [self._builder.mul(count, count.type(self._components))])

    def _spare(self) -> Code:
        size = LANES * self._components
        return cgutils.alloca_once(self._builder, self._number, size=size)

    def _load(self, address: Code, kind: Any) -> Code:
        return self._builder.load(self._builder.bitcast(address, kind.as_pointer()), align=1)


def _unzipped(builder: Builder, registers: Sequence[Code], number: Any) -> list[Code]:
    """The even and the odd of the numbers in two registers."""
    count = 128 // number.width
    first, second = (builder.bitcast(one, ir.VectorType(number, count)) for one in registers)
    return [shuffled(builder, first, second, range(n, 2 * count, 2)) for n in (0, 1)]


def _mirrored(builder: Builder, index: Code, size: Code) -> Code:
    """As `pixels.mirrored`. A call to that would cost the registers that hold lanes."""
    away = call(builder, "abs.i64", _LONG, index, cgutils.false_bit)
    back = builder.sub(builder.sub(builder.add(size, size), _LONG(2)), away)
    return call(builder, "smax.i64", _LONG, call(builder, "smin.i64", _LONG, away, back), _LONG(0))


def _exp2(builder: Builder, power: Code) -> Code:
    """Within 3%: a float's bits, read as an integer, rise nearly as its logarithm does."""
    bits = builder.fmul(power, FLOATS(2.0**23))
    if builder.module.triple.startswith("aarch64"):
        words = call(builder, f"fptoui.sat.v{LANES}i32.v{LANES}f32", WORDS, bits)
    else:
        bits = call(builder, f"maxnum.v{LANES}f32", FLOATS, bits, FLOATS(0.0))
        words = builder.fptosi(bits, WORDS)
    return builder.bitcast(words, FLOATS)


def _intrinsic(emit: Callable[..., Code], result: Any, *takes: Any) -> Any:
    """A function for Numba. Where it takes `None`, that is any array, and becomes a `_Memory`."""

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Code]) -> Code:
        arguments = [
            _Memory(context, builder, kind, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *arguments) if takes[0] else emit(*arguments)

    def typed(*given: Any) -> Any:
        kinds = [kind or own for kind, own in zip(takes, given, strict=True)]
        return (result if isinstance(result, types.Type) else result(given[0]))(*kinds), lower

    # Numba counts the parameters.
    by_count = (
        lambda _, a: typed(a),
        lambda _, a, b: typed(a, b),
        lambda _, a, b, c: typed(a, b, c),
        lambda _, a, b, c, d: typed(a, b, c, d),
    )
    return intrinsic(by_count[len(takes) - 1])


def _block_of(picture: Any) -> Any:
    return types.UniTuple(_WHOLE_COLOUR if picture.dtype == types.uint8 else _COLOUR, 4)


_AT = None, _INDEX, _INDEX
IN_PLACE_OF = {
    pixels.read: _intrinsic(_Memory.read, _COLOUR, *_AT),
    pixels.read_anywhere: _intrinsic(_Memory.read_anywhere, _COLOUR, *_AT),
    pixels.read_whole: _intrinsic(_Memory.read_whole, _WHOLE_COLOUR, *_AT),
    pixels.read_shares: _intrinsic(_Memory.read_shares, types.UniTuple(WHOLE, 4), *_AT),
    pixels.gather: _intrinsic(_Memory.gather, _COLOUR, None, *_AT),
    pixels.gather_block: _intrinsic(_Memory.gather_block, _block_of, None, *_AT),
    pixels.read_flat: _intrinsic(_Memory.read_flat, VALUE, None, _INDEX),
    pixels.look_up: _intrinsic(_Memory.look_up, VALUE, None, VALUE),
    pixels.write: _intrinsic(_Memory.write, types.none, *_AT, _COLOUR),
    pixels.write_whole: _intrinsic(_Memory.write, types.none, *_AT, _WHOLE_COLOUR),
    pixels.as_value: _intrinsic(lambda _, converted: converted, VALUE, VALUE),
    pixels.exp2_biased: _intrinsic(_exp2, VALUE, VALUE),
}
