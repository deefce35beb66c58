"""What each stage does to one pixel. pixels.py has the rules.

Those that opencv.py lists are compiled for a GPU only, and may do as they like with `x`.
"""

from numpy import float32

from sensorloop_preprocess.kernels.pixels import (
    BLACK,
    HALF,
    LANES,
    ONE,
    TWO,
    WHITE,
    ZERO,
    Array,
    Colour,
    Value,
    Whole,
    added,
    as_value,
    as_values,
    clamped,
    difference,
    distance,
    dot,
    exp2_biased,
    gather,
    gather_block,
    look_up,
    over_255,
    read,
    read_anywhere,
    read_flat,
    read_grey,
    read_shares,
    read_whole,
    scaled,
    write,
    write_grey,
    write_whole,
)

Pictures = tuple[Array, ...]

# BT.601 with limited range: the factors for B, G and R, and the offset.
_Y, _U, _V = (
    tuple(map(float32, row))
    for row in (
        (0.098, 0.504, 0.257, 16),
        (0.439, -0.291, -0.148, 128),
        (-0.071, -0.368, 0.439, 128),
    )
)
_BINOMIAL = tuple(float32(n / 16) for n in (1, 4, 6, 4, 1))
# Part of a Laplacian pyramid's sum can be darker than black, or lighter than white.
_FUSED_BLACK = 30_000


def demosaic(y: int, x: int, out: Array, mosaic: Array, red_at: tuple[int, int]) -> None:
    """Bilinear. As in OpenCV, the outermost pixels are copies of those next to them."""
    row, column = clamped(y, 1, out.shape[0] - 2), clamped(x, 1, out.shape[1] - 2)
    own, across = read_grey(mosaic, row, column), _beside(mosaic, row, column)
    upright = (read_grey(mosaic, row - 1, column) + read_grey(mosaic, row + 1, column)) * HALF
    diagonal = (_beside(mosaic, row - 1, column) + _beside(mosaic, row + 1, column)) * HALF
    # Each row has green and one other colour.
    blue_row = (row + red_at[0]) & 1
    if (column + red_at[1] + blue_row) & 1:
        present, green, absent = across, own, upright
    else:
        present, green, absent = own, (across + upright) * HALF, diagonal
    write(out, y, x, (present, green, absent) if blue_row else (absent, green, present))


def _beside(mosaic: Array, y: int, x: int) -> Value:
    return (read_grey(mosaic, y, x - 1) + read_grey(mosaic, y, x + 1)) * HALF


def develop(
    y: int, x: int, out: Array, raw: Array, black: Value, gain: Value, curve: Array
) -> None:
    """(value - black) * gain, or what the `curve` has for that, if it has more than one entry."""
    blue, green, red = read(raw, y, x)
    write(
        out,
        y,
        x,
        (
            _level(blue, black, gain, curve),
            _level(green, black, gain, curve),
            _level(red, black, gain, curve),
        ),
    )


def _level(value: Value, black: Value, gain: Value, curve: Array) -> Value:
    level = (value - black) * gain
    if len(curve) == 1:
        return clamped(level, ZERO, WHITE)
    return look_up(curve, clamped(level, ZERO, float32(len(curve) - 1)))


def remap(y: int, x: int, out: Array, picture: Array, places: Array, shares: Array) -> None:
    """Bilinear: 2x2 pixels, each by its share in 255ths."""
    write_whole(out, y, x, over_255(_blended(picture, places, shares, y, x)))


def remap_deep(y: int, x: int, out: Array, picture: Array, places: Array, shares: Array) -> None:
    """The same for more than 8 bits."""
    write(out, y, x, scaled(as_values(_blended(picture, places, shares, y, x)), ONE / WHITE))


def _blended(picture: Array, places: Array, shares: Array, y: int, x: int) -> Colour:
    a, b, c, d = gather_block(picture, places, y, x)
    of_a, of_b, of_c, of_d = read_shares(shares, y, x)
    return added(added(added(scaled(a, of_a), b, of_b), c, of_c), d, of_d)


def pick(y: int, x: int, out: Array, picture: Array, places: Array) -> None:
    write(out, y, x, gather(picture, places, y, x))


def shift(y: int, x: int, out: Array, picture: Array, by: tuple[int, int]) -> None:
    write(out, y, x, read_anywhere(picture, y + by[0], x + by[1]))


def resize(y: int, x: int, out: Array, picture: Array, box: tuple[int, ...], fill: int) -> None:
    """Bilinear, into the `box` of top, left, height and width."""
    top, left, height, width = box
    if not (top <= y < top + height and left <= x < left + width):
        write(out, y, x, (float32(fill), float32(fill), float32(fill)))
        return
    row, down = _source(y - top, picture.shape[0], height)
    column, right = _source(x - left, picture.shape[1], width)
    upper = _between(
        read_anywhere(picture, row, column), read_anywhere(picture, row, column + 1), right
    )
    lower = _between(
        read_anywhere(picture, row + 1, column), read_anywhere(picture, row + 1, column + 1), right
    )
    write(out, y, x, _between(upper, lower, down))


def _source(index: int, old: int, new: int) -> tuple[int, Value]:
    place = (float32(index) + HALF) * (float32(old) / float32(new)) - HALF
    place = clamped(place, ZERO, float32(old - 1))
    return int(place), place - float32(int(place))


def _between(a: Colour, b: Colour, share: Value) -> Colour:
    return added(a, difference(b, a), share)


def temporal(
    y: int, x: int, out: Array, picture: Array, previous: Array, ramp: tuple[int, int, int]
) -> None:
    """The new frame has `alpha` 255ths, and `slope` / 128 more for each level past `start`."""
    alpha, start, slope = ramp
    now, before = read_whole(picture, y, x), read_whole(previous, y, x)
    motion = clamped(distance(now, before), start, 2 * start) - start
    share = min(alpha + (motion * slope >> 7), 255)
    write_whole(out, y, x, over_255(added(scaled(now, share), before, 255 - share)))


def amplify(y: int, x: int, out: Array, picture: Array, gains: tuple[int, int, int]) -> None:
    """`recolour` for gains alone, which are in 256ths and at most 2."""
    blue, green, red = read_whole(picture, y, x)
    colour = _amplified(blue, gains[0]), _amplified(green, gains[1]), _amplified(red, gains[2])
    write_whole(out, y, x, colour)


def _amplified(level: Whole, gain: int) -> Whole:
    return min(level * (gain >> 8 & 3) + ((level * (gain & 255) + 128) >> 8), 255)


def recolour(y: int, x: int, out: Array, picture: Array, matrix: tuple[Colour, ...]) -> None:
    colour = read(picture, y, x)
    write(out, y, x, (dot(colour, matrix[0]), dot(colour, matrix[1]), dot(colour, matrix[2])))


def to_planes(
    y: int,
    x: int,
    out: Array,
    picture: Array,
    margin: int,
    planes: tuple[int, ...],
    factors: Colour,
    offsets: Colour,
) -> None:
    """B, G and R go to these `planes` of `out`, with a mirrored margin."""
    blue, green, red = read_anywhere(picture, y - margin, x - margin)
    write_grey(out[0, planes[2]], y, x, red * factors[2] + offsets[2])
    write_grey(out[0, planes[1]], y, x, green * factors[1] + offsets[1])
    write_grey(out[0, planes[0]], y, x, blue * factors[0] + offsets[0])


def bilateral(
    y: int,
    x: int,
    out: Array,
    planes: Array,
    margin: int,
    steps: Array,
    nearness: Array,
    unit: Value,
) -> None:
    """`planes` count in `unit`s, such that a weight is 2^(nearness - distance²).

    Each of the `steps` through a plane leads to a neighbour, and backwards to another.
    """
    index = (y + margin) * planes.shape[3] + x + margin
    centre = _from_planes(planes, index, out)
    total, weights = centre, ONE
    for tap in range(len(steps)):
        a = _from_planes(planes, index + steps[tap], out)
        b = _from_planes(planes, index - steps[tap], out)
        from_a, from_b = distance(a, centre), distance(b, centre)
        of_a = exp2_biased(read_flat(nearness, 2 * LANES * tap) - from_a * from_a)
        of_b = exp2_biased(read_flat(nearness, 2 * LANES * tap + LANES) - from_b * from_b)
        total, weights = added(added(total, a, of_a), b, of_b), weights + (of_a + of_b)
    write(out, y, x, scaled(total, unit / weights))


def _from_planes(planes: Array, index: int, like: Array) -> Colour:
    size = planes.shape[2] * planes.shape[3] if like.ndim == 3 else 0
    return (
        read_flat(planes, index),
        read_flat(planes, index + size),
        read_flat(planes, index + 2 * size),
    )


def reduce(y: int, x: int, out: Array, picture: Array) -> None:
    """The next level of a Gaussian pyramid."""
    total = BLACK
    for down in range(5):
        for right in range(5):
            neighbour = read_anywhere(picture, 2 * y + down - 2, 2 * x + right - 2)
            total = added(total, neighbour, _BINOMIAL[down] * _BINOMIAL[right])
    write(out, y, x, total)


def expand(y: int, x: int, out: Array, picture: Array) -> None:
    """A level at the size of the one before."""
    total = BLACK
    for down in range(y & 1, 5, 2):
        row = min((y + down - 2) >> 1, picture.shape[0] - 1)
        for right in range(x & 1, 5, 2):
            neighbour = read_anywhere(picture, row, min((x + right - 2) >> 1, picture.shape[1] - 1))
            total = added(total, neighbour, _BINOMIAL[down] * _BINOMIAL[right])
    write(out, y, x, scaled(total, TWO * TWO))


def subtract(y: int, x: int, out: Array, a: Array, b: Array) -> None:
    write(out, y, x, difference(read(a, y, x), read(b, y, x)))


def nv12(y: int, x: int, out: Array, picture: Array) -> None:
    """As in OpenCV, 2x2 pixels have the chroma of the first."""
    height = picture.shape[0]
    if y < height:
        colour, factors = read_anywhere(picture, y, x), _Y
    else:
        colour, factors = read_anywhere(picture, 2 * (y - height), x - (x & 1)), _V if x & 1 else _U
    write_grey(out, y, x, dot(colour, (factors[0], factors[1], factors[2])) + factors[3])


def _exposedness(colour: Colour) -> Whole:
    """1 - 2|I - 0.5| in 128ths of 255ths. A pixel that is white in every exposure needs some."""
    luma = dot(colour, (29, 150, 77))
    return max(min(luma, 255 * 256 - luma), 128)


def fuse(y: int, x: int, out: Array, exposures: Pictures) -> None:
    total, weights = BLACK, ZERO
    for number in range(len(exposures)):
        colour = read_whole(exposures[number], y, x)
        weight = as_value(_exposedness(colour))
        total, weights = added(total, as_values(colour), weight), weights + weight
    write(out, y, x, scaled(total, ONE / weights))


def weigh(y: int, x: int, out: Array, exposures: Pictures) -> None:
    """A plane for each exposure but the last, with its share in 256ths."""
    weights = 0
    for number in range(len(exposures)):
        weight = (_exposedness(read_whole(exposures[number], y, x)) + 64) >> 7
        if number < len(exposures) - 1:
            write_whole(out[0, number], y, x, (weight, weight, weight))
        weights = weights + weight
    factor = (WHITE + ONE) / as_value(weights)
    for number in range(len(exposures) - 1):
        write_grey(out[0, number], y, x, read_grey(out[0, number], y, x) * factor)


def fuse_coarsest(y: int, x: int, out: Array, levels: Pictures, shares: Pictures) -> None:
    """What is fused so far is uint16: 16ths of a level above `_FUSED_BLACK`."""
    blue, green, red = _mixed(levels, shares, y, x)
    write_whole(out, y, x, (blue + _FUSED_BLACK, green + _FUSED_BLACK, red + _FUSED_BLACK))


def fuse_detail(
    y: int, x: int, out: Array, levels: Pictures, blurred: Pictures, shares: Pictures, base: Array
) -> None:
    """Adds the exposures' Laplacian levels, each by its share, to what is fused of those above."""
    sharp = added(read_whole(base, y, x), _mixed(levels, shares, y, x), 1)
    blue, green, red = difference(sharp, _mixed(blurred, shares, y, x))
    if out.itemsize == 1:
        write_whole(out, y, x, (_finished(blue), _finished(green), _finished(red)))
    else:
        write_whole(out, y, x, (blue, green, red))


def _mixed(pictures: Pictures, shares: Pictures, y: int, x: int) -> Colour:
    """In 16ths of a level. The last has what the others leave, however theirs were rounded."""
    total, rest = (0, 0, 0), 256
    for number in range(len(shares)):
        share = min(read_whole(shares[number], y, x)[0], rest)
        total, rest = added(total, read_whole(pictures[number], y, x), share), rest - share
    blue, green, red = added(total, read_whole(pictures[-1], y, x), rest)
    return blue >> 4, green >> 4, red >> 4


def _finished(fused: Whole) -> Whole:
    return min((max(fused, _FUSED_BLACK) - (_FUSED_BLACK - 8)) >> 4, 255)
