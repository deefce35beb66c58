"""pixels.py's functions for several pixels at once, as LLVM code.

Converting between integers and floats takes four times as long as adding on many cores. So a byte
becomes a float by being placed in the low bits of 2^23, and is rounded by adding such a number.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sensorloop_preprocess.kernels import pixels
from sensorloop_preprocess.kernels.lanes import (
    COLOUR,
    FLOATS,
    LANES,
    VALUE,
    WORD,
    WORDS,
    Builder,
    Code,
    call,
    shuffled,
    vector,
)

_LONG, _INDEX = ir.IntType(64), types.int64
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
# A register, which holds the bytes of four pixels and a few more.
_QUAD = ir.VectorType(ir.IntType(8), 16)
_READ_AHEAD = 2


class _Memory:
    """Emits the code that moves numbers between an array and lanes."""

    def __init__(self, context: Any, builder: Builder, kind: Any, value: Code) -> None:
        assert kind.layout == "C"
        self._context, self._builder, self._dtype = context, builder, kind.dtype
        array = context.make_array(kind)(context, builder, value)
        self._data, self._shape = array.data, cgutils.unpack_tuple(builder, array.shape)
        self._components = 3 if kind.ndim == 3 else 1
        self._number = context.get_data_type(kind.dtype)
        self._is_bgr8 = kind.ndim == 3 and kind.dtype == types.uint8

    def read(self, y: Code, x: Code) -> Code:
        builder, start, step = self._builder, self._run(y, x), self._components
        if self._is_bgr8:
            quads = [self._load(self._after(start, n), _QUAD) for n in (0, 4)]
            return self._colour(self._from_bytes(quads, first, 3) for first in range(3))
        run = self._load(start, ir.VectorType(self._number, LANES * step))
        return self._colour(
            self._floats(shuffled(builder, run, run, range(first, LANES * step, step)))
            for first in range(step)
        )

    def gather(self, places: "_Memory", y: Code, x: Code) -> Code:
        builder, black = self._builder, self._spare()
        cgutils.memset(builder, black, self._bytes(_LONG(1)), 0)
        return self._gathered(
            builder.select(
                builder.icmp_signed("==", place, _LONG(pixels.OUTSIDE)),
                black,
                self._after(self._data, place),
            )
            for place in places._places(y, x)
        )

    def gather_block(self, places: "_Memory", y: Code, x: Code) -> Code:
        upper = [self._after(self._data, place) for place in places._places(y, x)]
        lower = [self._after(address, self._shape[1]) for address in upper]
        if self._is_bgr8:
            corners = self._pairs(upper, 0) + self._pairs(lower, 2)
        else:
            corners = [
                self._gathered(self._after(address, right) for address in row)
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
        return builder.extract_value(self._gathered(self._after(self._data, n) for n in each), 0)

    def write(self, y: Code, x: Code, colour: Code) -> None:
        builder = self._builder
        run, *others = map(self._stored, cgutils.unpack_tuple(builder, colour)[: self._components])
        if others:
            first = shuffled(builder, run, others[0], range(2 * LANES))
            second = shuffled(builder, others[1], others[1], range(2 * LANES))
            lanes = (component * LANES + lane for lane in range(LANES) for component in range(3))
            run = shuffled(builder, first, second, lanes)
        address, spare, room = self._address(y, x), self._spare(), builder.sub(self._shape[1], x)
        fits = builder.icmp_signed(">=", room, _LONG(LANES))
        to = builder.bitcast(builder.select(fits, address, spare), run.type.as_pointer())
        builder.store(run, to, align=1)
        with cgutils.if_unlikely(builder, builder.not_(fits)):
            cgutils.raw_memcpy(builder, address, spare, self._bytes(room), 1)

    def _run(self, y: Code, x: Code) -> Code:
        """The address of the pixels from here on: at a border, of a mirrored copy."""
        builder, (height, width, *_) = self._builder, self._shape
        y, spare = self._mirrored(y, height), self._spare()
        end = builder.add(x, _LONG(LANES + _READ_AHEAD))
        inside = builder.and_(
            builder.icmp_signed(">=", x, _LONG(0)), builder.icmp_signed("<=", end, width)
        )
        with (
            cgutils.if_unlikely(builder, builder.not_(inside)),
            cgutils.for_range(builder, _LONG(LANES)) as loop,
        ):
            source = self._address(y, self._mirrored(builder.add(x, loop.index), width))
            to = self._after(spare, loop.index)
            cgutils.raw_memcpy(builder, to, source, self._bytes(_LONG(1)), 1)
        return builder.select(inside, self._address(y, x), spare)

    def _places(self, y: Code, x: Code) -> list[Code]:
        start, builder = self._run(y, x), self._builder
        return [builder.sext(builder.load(self._after(start, n)), _LONG) for n in range(LANES)]

    def _gathered(self, addresses: Iterable[Code]) -> Code:
        builder, each = self._builder, list(addresses)
        return self._colour(
            self._floats(vector(builder, [builder.load(builder.gep(a, [WORD(n)])) for a in each]))
            for n in range(self._components)
        )

    def _pairs(self, addresses: Sequence[Code], early: int) -> list[Code]:
        """Two pixels from one load of eight bytes, which starts `early` so as to end inside."""
        builder = self._builder
        longs = [self._load(builder.gep(a, [WORD(-early)]), _LONG) for a in addresses]
        twos = [
            builder.bitcast(vector(builder, longs[n : n + 2]), ir.VectorType(WORD, 4))
            for n in range(0, LANES, 2)
        ]
        halves = [
            [
                builder.bitcast(shuffled(builder, a, b, range(half, 8, 2)), _QUAD)
                for a, b in (twos[:2], twos[2:])
            ]
            for half in (0, 1)
        ]
        return [
            self._colour(self._from_bytes(halves[n // 4], n % 4, 4) for n in range(at, at + 3))
            for at in (early, early + 3)
        ]

    def _from_bytes(self, quads: Sequence[Code], first: int, step: int) -> Code:
        """Four bytes of each of two registers."""
        builder, two_to_23 = self._builder, _QUAD([0, 0, 0, 0x4B] * 4)
        lanes = [first + n // 4 * step if n % 4 == 0 else 16 + n for n in range(16)]
        low, high = (shuffled(builder, quad, two_to_23, lanes) for quad in quads)
        biased = builder.bitcast(shuffled(builder, low, high, range(32)), FLOATS)
        return builder.fsub(biased, FLOATS(2.0**23))

    def _floats(self, numbers: Code) -> Code:
        builder = self._builder
        if self._dtype == types.float32:
            return numbers
        if self._dtype.signed:
            return builder.sitofp(numbers, FLOATS)
        biased = builder.or_(builder.zext(numbers, WORDS), WORDS(0x4B000000))
        return builder.fsub(builder.bitcast(biased, FLOATS), FLOATS(2.0**23))

    def _rounded(self, floats: Code) -> Code:
        biased = self._builder.fadd(floats, FLOATS(1.5 * 2**23))
        return self._builder.trunc(self._builder.bitcast(biased, WORDS), _SHORTS)

    def _stored(self, floats: Code) -> Code:
        if self._dtype == types.float32:
            return floats
        shorts = self._rounded(floats)
        if self._dtype != types.uint8:
            return shorts
        for name, limit in ("smax", 0), ("smin", 255):
            shorts = call(self._builder, f"{name}.v{LANES}i16", _SHORTS, shorts, _SHORTS(limit))
        return self._builder.trunc(shorts, ir.VectorType(self._number, LANES))

    def _colour(self, components: Iterable[Code]) -> Code:
        return cgutils.pack_array(self._builder, (list(components) * 3)[:3])

    def _mirrored(self, index: Code, size: Code) -> Code:
        signature, values = _INDEX(_INDEX, _INDEX), (index, size)
        return self._context.compile_internal(self._builder, pixels.mirrored, signature, values)

    def _address(self, y: Code, x: Code) -> Code:
        return self._after(self._data, self._builder.add(self._builder.mul(y, self._shape[1]), x))

    def _after(self, start: Code, count: Code) -> Code:
        """The address `count` pixels on."""
        count = _LONG(count) if isinstance(count, int) else count
        return self._builder.gep(start, [self._builder.mul(count, count.type(self._components))])

    def _bytes(self, count: Code) -> Code:
        return self._builder.mul(count, _LONG(self._components * self._dtype.bitwidth // 8))

    def _spare(self) -> Code:
        size = (LANES + _READ_AHEAD) * self._components
        return cgutils.alloca_once(self._builder, self._number, size=size)

    def _load(self, address: Code, kind: Any) -> Code:
        return self._builder.load(self._builder.bitcast(address, kind.as_pointer()), align=1)


def _alternate(builder: Builder, x: Code, even: Code, odd: Code) -> Code:
    first_even = shuffled(builder, even, odd, (n + n % 2 * LANES for n in range(LANES)))
    first_odd = shuffled(builder, odd, even, (n + n % 2 * LANES for n in range(LANES)))
    return builder.select(builder.trunc(x, ir.IntType(1)), first_odd, first_even)


def _exp2(builder: Builder, power: Code) -> Code:
    """Within 3%: a float's bits, read as an integer, rise nearly as its logarithm does."""
    bits = builder.fmul(builder.fadd(power, FLOATS(127 - 0.0437)), FLOATS(2.0**23))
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
        return result(*(kind or own for kind, own in zip(takes, given, strict=True))), lower

    # Numba counts the parameters.
    by_count = (
        lambda _, a: typed(a),
        lambda _, a, b: typed(a, b),
        lambda _, a, b, c: typed(a, b, c),
        lambda _, a, b, c, d: typed(a, b, c, d),
    )
    return intrinsic(by_count[len(takes) - 1])


_BLOCK = types.UniTuple(COLOUR, 4)
IN_PLACE_OF = {
    pixels.read: _intrinsic(_Memory.read, COLOUR, None, _INDEX, _INDEX),
    pixels.gather: _intrinsic(_Memory.gather, COLOUR, None, None, _INDEX, _INDEX),
    pixels.gather_block: _intrinsic(_Memory.gather_block, _BLOCK, None, None, _INDEX, _INDEX),
    pixels.read_flat: _intrinsic(_Memory.read_flat, VALUE, None, _INDEX),
    pixels.look_up: _intrinsic(_Memory.look_up, VALUE, None, VALUE),
    pixels.write: _intrinsic(_Memory.write, types.none, None, _INDEX, _INDEX, COLOUR),
    pixels.alternate: _intrinsic(_alternate, VALUE, _INDEX, VALUE, VALUE),
    pixels.exp2: _intrinsic(_exp2, VALUE, VALUE),
}
