"""A Numba type for the numbers of several pixels side by side, and its arithmetic.

Left to itself, LLVM vectorises no loop over pixels that gathers, or that has a loop over neighbours
inside. With this type every formula is vector code, for whichever vector unit the CPU has.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typeconv.castgraph import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from sensorloop_preprocess.kernels.pixels import MARGIN

Builder: TypeAlias = Any
Code: TypeAlias = Any
"""A value in LLVM's code."""

LANES = MARGIN
WORD = ir.IntType(32)
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(WORD, LANES)


class Lanes(types.Type):
    """`LANES` float32 numbers. A plain number stands for as many copies of itself."""

    def can_convert_from(self, _: Any, other: types.Type) -> Conversion | None:
        return Conversion.safe if isinstance(other, types.Number) else None


VALUE = Lanes("Lanes")
COLOUR = types.UniTuple(VALUE, 3)
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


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


def _from_number(context: Any, builder: Builder, kind: Any, _: Any, value: Code) -> Code:
    return vector(builder, [context.cast(builder, value, kind, types.float32)] * LANES)


def _instruction(name: str) -> Callable[..., Code]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])


def _function(name: str) -> Callable[..., Code]:
    return lambda builder, *values: call(builder, f"{name}.v{LANES}f32", FLOATS, *values)


def _define(function: Any, count: int, emit: Callable[..., Code]) -> None:
    """Teaches Numba `function` for `count` arguments, of which at least one is `Lanes`."""

    def result(*kinds: Any) -> Any:
        return VALUE if VALUE in kinds else None

    def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Code]) -> Code:
        given = zip(values, signature.args, strict=True)
        return emit(builder, *(context.cast(builder, *pair, VALUE) for pair in given))

    type_callable(function)(
        lambda _: (lambda a: result(a)) if count == 1 else lambda a, b: result(a, b)
    )
    for kinds in product((Lanes, types.Number), repeat=count):
        if Lanes in kinds:
            lower_builtin(function, *kinds)(lower)


lower_cast(types.Number, Lanes)(_from_number)
_define(operator.add, 2, _instruction("fadd"))
_define(operator.sub, 2, _instruction("fsub"))
_define(operator.mul, 2, _instruction("fmul"))
_define(operator.truediv, 2, _instruction("fdiv"))
_define(min, 2, _function("minnum"))
_define(max, 2, _function("maxnum"))
_define(abs, 1, _function("fabs"))
