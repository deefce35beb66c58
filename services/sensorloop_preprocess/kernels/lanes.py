"""Numba types for the numbers of several pixels side by side, and their arithmetic.

Left to itself, LLVM vectorises no loop over pixels that gathers, or that has a loop over neighbours
inside. With these types every formula is vector code, for whichever vector unit the CPU has.
"""

import operator
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typeconv.castgraph import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from sensorloop_preprocess.kernels.pixels import LANES

Builder: TypeAlias = Any
Code: TypeAlias = Any
"""A value in LLVM's code."""

WORD = ir.IntType(32)
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(WORD, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)


class Lanes(types.Type):
    """`LANES` numbers. A plain number stands for as many copies of itself."""

    def __init__(self, number: types.Type, layout: Any) -> None:
        super().__init__(f"Lanes({number})")
        self.number, self.layout = number, layout

    def can_convert_from(self, _: Any, other: types.Type) -> Conversion | None:
        fits = isinstance(other, types.Number | Lanes) and (self == VALUE or _is_whole(other))
        return Conversion.safe if fits else None


VALUE, WHOLE = Lanes(types.float32, FLOATS), Lanes(types.uint16, SHORTS)
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.layout))


def _is_whole(kind: types.Type) -> bool:
    return kind == WHOLE or isinstance(kind, types.Integer)


def vector(builder: Builder, values: Sequence[Code]) -> Code:
    result = ir.VectorType(values[0].type, len(values))(ir.Undefined)
    for lane, value in enumerate(values):
        result = builder.insert_element(result, value, WORD(lane))
    return result


def shuffled(builder: Builder, first: Code, second: Code, lanes: Iterable[int]) -> Code:
    """These lanes of two vectors, which are numbered through."""
    chosen = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(chosen))(chosen))


def call(builder: Builder, name: str, result: Any, *values: Code) -> Code:
    """One of LLVM's own functions, whose name ends with the types that it is for."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, values)


def as_floats(builder: Builder, unsigned: Code) -> Code:
    """By placing them in the low bits of 2^23. On many cores, converting takes twice as long."""
    biased = builder.or_(builder.zext(unsigned, WORDS), WORDS(0x4B000000))
    return builder.fsub(builder.bitcast(biased, FLOATS), FLOATS(2.0**23))


def _cast(context: Any, builder: Builder, kind: Any, to: Lanes, value: Code) -> Code:
    if kind == WHOLE:
        return as_floats(builder, value)
    return vector(builder, [context.cast(builder, value, kind, to.number)] * LANES)


def _emit(builder: Builder, name: str, values: Sequence[Code]) -> Code:
    kind = values[0].type
    if name.startswith("llvm."):
        values = [*values, cgutils.false_bit] if name == "llvm.abs" else values
        suffix = "f32" if kind == FLOATS else "i16"
        return call(builder, f"{name.removeprefix('llvm.')}.v{LANES}{suffix}", kind, *values)
    return getattr(builder, name)(*values, flags=["contract"] if kind == FLOATS else [])


def _define(function: Any, count: int, on_floats: str, on_wholes: str) -> None:
    """Teaches Numba `function` for `count` arguments, of which at least one is `Lanes`."""

    def result(*kinds: Any) -> Any:
        if not any(isinstance(kind, Lanes) for kind in kinds):
            return None
        whole = all(map(_is_whole, kinds))
        return WHOLE if whole and on_wholes else VALUE if on_floats else None

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Code]) -> Code:
        kind, given = signature.return_type, zip(values, signature.args, strict=True)
        arguments = [context.cast(builder, *pair, kind) for pair in given]
        return _emit(builder, on_wholes if kind == WHOLE else on_floats, arguments)

    typer = (lambda a: result(a)) if count == 1 else lambda a, b: result(a, b)
    type_callable(function)(lambda _: typer)
    for kinds in product((Lanes, types.Number), repeat=count):
        if Lanes in kinds:
            lower_builtin(function, *kinds)(lower)


lower_cast(types.Number, Lanes)(_cast)
lower_cast(Lanes, Lanes)(_cast)
_define(operator.add, 2, "fadd", "add")
_define(operator.sub, 2, "fsub", "sub")
_define(operator.mul, 2, "fmul", "mul")
_define(operator.truediv, 2, "fdiv", "")
_define(operator.rshift, 2, "", "lshr")
_define(min, 2, "llvm.minnum", "llvm.umin")
_define(max, 2, "llvm.maxnum", "llvm.umax")
_define(abs, 1, "llvm.fabs", "llvm.abs")
