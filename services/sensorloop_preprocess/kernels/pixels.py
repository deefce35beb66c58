"""What formulas are made of: reading and writing pixels, and sums of colours.

A formula is `f(y, x, out, ...)`, and writes one pixel of `out`. On a GPU it runs as it stands, with
a thread for each pixel. On a CPU, vector_access.py takes the place of the functions that touch
memory, and a `Value` is the numbers of several pixels side by side. So a formula never branches on
a `Value`, does no more to `x` than add a whole number, and may be run twice for a pixel.

A `Value` is float32. Numba widens it at the first Python number, hence the constants.
"""

import math
from typing import Any, TypeAlias

from numpy import float32, int32

Array: TypeAlias = Any
"""C-contiguous, on the processor. A picture is (height, width, 3) BGR or (height, width) grey, and
planes are (1, count, height, width)."""
Value: TypeAlias = Any
Whole: TypeAlias = Any
"""From 0 to 65535, or a difference that goes into `abs`. A CPU works on twice as many at once."""
Colour: TypeAlias = tuple[Value, Value, Value]

ZERO, HALF, ONE, TWO, WHITE = map(float32, (0, 0.5, 1, 2, 255))
BLACK: Colour = (ZERO, ZERO, ZERO)
OUTSIDE = -1
"""In a table of places, which are row * width + column: no pixel."""
LANES = 8
"""How many pixels a CPU works on at once."""
EXP2_BIAS = 127 - 0.0437
"""It lets a CPU take the sum for a float's exponent."""
_BIAS, _LN_2 = float32(EXP2_BIAS), float32(math.log(2))


def mirrored(index: int, size: int) -> int:
    """OpenCV's default border: -1 is 1."""
    return max(min(abs(index), 2 * size - 2 - abs(index)), 0)


def read(picture: Array, y: int, x: int) -> Colour:
    """From a picture of the size of `out`, at the formula's own place. Grey comes three times."""
    return as_values(_at(picture, y * picture.shape[1] + x))


def read_whole(picture: Array, y: int, x: int) -> Colour:
    """The same as `Whole` numbers, from uint8 or uint16."""
    blue, green, red = _at(picture, y * picture.shape[1] + x)
    return int32(blue), int32(green), int32(red)


def read_anywhere(picture: Array, y: int, x: int) -> Colour:
    """The picture is mirrored at its borders."""
    return read(picture, mirrored(y, picture.shape[0]), mirrored(x, picture.shape[1]))


def read_shares(table: Array, y: int, x: int) -> tuple[Whole, ...]:
    """The four bytes of a uint32, lowest first."""
    word = table[y, x]
    return int32(word & 255), int32(word >> 8 & 255), int32(word >> 16 & 255), int32(word >> 24)


def gather(picture: Array, places: Array, y: int, x: int) -> Colour:
    """The pixel that a table names, or black."""
    return BLACK if places[y, x] == OUTSIDE else as_values(_at(picture, places[y, x]))


def gather_block(picture: Array, places: Array, y: int, x: int) -> tuple[Colour, ...]:
    """The 2x2 pixels, row by row, of which a table names the first; from uint8, as `Whole`."""
    top = places[y, x]
    low = top + picture.shape[1]
    return _at(picture, top), _at(picture, top + 1), _at(picture, low), _at(picture, low + 1)


def _at(picture: Array, place: int) -> Colour:
    step = 1 if picture.ndim == 3 else 0
    numbers, first = picture.flat, place * (1 + 2 * step)
    return numbers[first], numbers[first + step], numbers[first + 2 * step]


def as_values(colour: Colour) -> Colour:
    return as_value(colour[0]), as_value(colour[1]), as_value(colour[2])


def read_flat(numbers: Array, index: int) -> Value:
    """From float32, whatever their shape."""
    return numbers.flat[index]


def look_up(table: Array, value: Value) -> Value:
    """`value` has to be from 0 to the table's last index."""
    return float32(table[int32(value + HALF)])


def write(picture: Array, y: int, x: int, colour: Colour) -> None:
    """Rounds to integers, which have to fit 16 bits; uint8 saturates. Grey takes the first."""
    stored = _stored(picture, colour[0]), _stored(picture, colour[1]), _stored(picture, colour[2])
    write_whole(picture, y, x, stored)


def write_whole(picture: Array, y: int, x: int, colour: Colour) -> None:
    """Numbers that fit as they are."""
    if picture.ndim == 2:
        picture[y, x] = colour[0]
    else:
        picture[y, x, 0], picture[y, x, 1], picture[y, x, 2] = colour


def _stored(picture: Array, value: Value) -> Value:
    if picture.itemsize == 4:
        return value
    if picture.itemsize == 1:
        value = clamped(value, ZERO, WHITE)
    return float32(math.floor(value + HALF))


def as_value(number: Whole) -> Value:
    return float32(number)


def exp2_biased(power: Value) -> Value:
    """2^(power - EXP2_BIAS)."""
    return math.exp((power - _BIAS) * _LN_2)


def read_grey(plane: Array, y: int, x: int) -> Value:
    return read(plane, y, x)[0]


def write_grey(plane: Array, y: int, x: int, value: Value) -> None:
    write(plane, y, x, (value, value, value))


def clamped(value: Value, least: Value, most: Value) -> Value:
    return min(max(value, least), most)


def scaled(colour: Colour, factor: Value) -> Colour:
    return colour[0] * factor, colour[1] * factor, colour[2] * factor


def added(total: Colour, colour: Colour, factor: Value) -> Colour:
    """total + colour * factor."""
    return (
        total[0] + colour[0] * factor,
        total[1] + colour[1] * factor,
        total[2] + colour[2] * factor,
    )


def difference(a: Colour, b: Colour) -> Colour:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


def distance(a: Colour, b: Colour) -> Value:
    return abs(a[0] - b[0]) + abs(a[1] - b[1]) + abs(a[2] - b[2])


def over_255(colour: Colour) -> Colour:
    """`Whole` numbers up to 255², divided and rounded."""
    blue, green, red = colour[0] + 128, colour[1] + 128, colour[2] + 128
    return (blue + (blue >> 8)) >> 8, (green + (green >> 8)) >> 8, (red + (red >> 8)) >> 8


def dot(colour: Colour, factors: Colour) -> Value:
    return colour[0] * factors[0] + colour[1] * factors[1] + colour[2] * factors[2]
