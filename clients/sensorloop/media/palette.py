"""Label images: ids and colours by look-up in a palette that is given, never discovered."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from sensorloop.errors import InvalidError, LimitError

UNKNOWN = -1
MAX_ID = (1 << 24) - 1
MAX_SNAP_COLORS = 4096
# Snapping works on this many pixels, and this many pairs of colours, at a time.
_SNAP_PIXELS = 1 << 17
_SNAP_PAIRS = 1 << 20

Picture = NDArray[np.uint8]
Ids = NDArray[np.int32]


class Box(NamedTuple):
    """In pixels; `picture[top:bottom, left:right]` is the box."""

    left: int
    top: int
    right: int
    bottom: int


class Palette:
    """Colours are given as R, G, B, as in palette files. Pictures are (H, W, 3) uint8 BGR."""

    def __init__(
        self,
        colors: Mapping[int, Sequence[int]] | Sequence[Sequence[int]] | NDArray[Any],
        names: Mapping[int, str] | None = None,
    ) -> None:
        """`colors` is by id, or a list whose positions are the ids."""
        try:
            table = np.asarray(list(colors.values()) if isinstance(colors, Mapping) else colors)
        except ValueError:
            table = np.zeros(0)
        ids = np.array(list(colors)) if isinstance(colors, Mapping) else np.arange(len(table))
        if table.shape[1:] != (3,) or table.dtype.kind not in "iu" or not table.size:
            raise InvalidError("a palette needs one or more colours of three whole numbers")
        if table.min() < 0 or table.max() > 255:
            raise InvalidError("the numbers of a colour are from 0 to 255")
        if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() > MAX_ID:
            raise InvalidError(f"a palette's ids are whole numbers from 0 to {MAX_ID}")
        self.names = dict(names or {})
        self._rgb = table.astype(np.uint8)
        keys = _keys(self._rgb[None, :, ::-1])
        order = np.argsort(keys, kind="stable")
        self._keys, self._ids = keys[order], ids[order].astype(np.int32)
        if len(twins := np.flatnonzero(np.diff(self._keys) == 0)):
            first, second = self._ids[twins[0] : twins[0] + 2]
            raise InvalidError(f"the ids {first} and {second} have the same colour")
        # One further than the last id, which is where all others look: black, and not valid.
        self._key_of_id = np.full(ids.max() + 2, 1 << 24, np.uint32)
        self._key_of_id[self._ids] = self._keys
        self._nearest: NDArray[np.uint16] | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads AirSim's seg_rgbs.txt, or JSON."""
        from sensorloop.formats.palette_file import read_palette

        try:
            return cls(*read_palette(Path(path)))
        except InvalidError as error:
            raise InvalidError(f"{path}: {error}") from None

    @classmethod
    def from_bytes(cls, colors: bytes) -> Self:
        """From `Channel.palette`; the ids are the positions."""
        return cls(np.frombuffer(colors, np.uint8).reshape(-1, 3))

    def __bytes__(self) -> bytes:
        return self._rgb.tobytes()

    def __len__(self) -> int:
        return len(self._rgb)

    def hex_colors(self) -> list[str]:
        """As an encode job's settings take them."""
        return [f"#{color.tobytes().hex()}" for color in self._rgb]

    def colorize(self, ids: NDArray[np.integer[Any]]) -> Picture:
        """(H, W) ids to a label image."""
        if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size:
            raise InvalidError(f"ids are an (H, W) array of integers, not {ids.dtype} {ids.shape}")
        keys = self._key_of_id.take(ids, mode="clip")
        if ids.min() < 0 or keys.max() >> 24:
            raise InvalidError(
                f"the id {ids[(ids < 0) | (keys >> 24 > 0)][0]} is not in the palette"
            )
        return _picture(keys)

    def ids(self, picture: Picture) -> Ids:
        """A label image to (H, W) ids, with -1 where the colour is not in the palette."""
        starts, ids = self._runs(picture)
        lengths = np.diff(starts, append=picture.shape[0] * picture.shape[1])
        return np.repeat(ids, lengths).reshape(picture.shape[:2])

    def masks(
        self, picture: Picture, ids: Iterable[int] | None = None
    ) -> dict[int, NDArray[np.bool_]]:
        """(H, W) masks of `ids`; by default of each id that shows."""
        found = self.ids(picture)
        return {id_: found == id_ for id_ in (self.boxes(picture) if ids is None else ids)}

    def boxes(self, picture: Picture) -> dict[int, Box]:
        """The box around each id that shows."""
        height, width = picture.shape[:2]
        starts, ids = self._runs(picture)
        rows, lefts = np.divmod(starts, width)
        rights = lefts + np.diff(starts, append=height * width)
        order = np.argsort(ids, kind="stable")
        shown, firsts = np.unique(ids[order], return_index=True)
        sides = (
            (np.minimum, lefts),
            (np.minimum, rows),
            (np.maximum, rights),
            (np.maximum, rows + 1),
        )
        boxes = map(Box, *(fold.reduceat(side[order], firsts).tolist() for fold, side in sides))
        return {id_: box for id_, box in zip(shown.tolist(), boxes, strict=True) if id_ != UNKNOWN}

    def iou(self, a: Picture, b: Picture) -> dict[int, float]:
        """Intersection over union, for each id that shows in either."""
        if a.shape != b.shape:
            raise InvalidError(f"label images of shapes {a.shape} and {b.shape} cannot be compared")
        (starts_a, ids_a), (starts_b, ids_b) = self._runs(a), self._runs(b)
        starts = np.union1d(starts_a, starts_b)
        lengths = np.diff(starts, append=a.shape[0] * a.shape[1])
        first = ids_a[np.searchsorted(starts_a, starts, side="right") - 1]
        second = ids_b[np.searchsorted(starts_b, starts, side="right") - 1]
        shown, classes = np.unique([first, second], return_inverse=True)
        both = np.bincount(classes[0], lengths * (first == second), len(shown))
        either = np.bincount(classes.ravel(), np.tile(lengths, 2)) - both
        scores = zip(shown.tolist(), (both / either).tolist(), strict=True)
        return {id_: score for id_, score in scores if id_ != UNKNOWN}

    def snap(self, picture: Picture) -> Picture:
        """Gives each pixel the palette's nearest colour. Colours that lie close can be confused."""
        _check(picture)
        if len(self) > MAX_SNAP_COLORS:
            raise LimitError(f"snapping takes up to {MAX_SNAP_COLORS} colours, not {len(self)}")
        # For each of the 2**24 colours: 0 until it is first met, then 1 + its nearest one's place.
        if (nearest := self._nearest) is None:
            nearest = self._nearest = np.zeros(1 << 24, np.uint16)
        snapped = np.empty(picture.shape, np.uint8)
        step = max(1, _SNAP_PIXELS // picture.shape[1])
        for top in range(0, len(picture), step):
            keys = _keys(picture[top : top + step])
            if not (places := nearest.take(keys)).all():
                new = np.unique(keys[places == 0])
                nearest[new] = self._places_nearest(new) + 1
                places = nearest.take(keys)
            snapped[top : top + step] = _picture(
                self._keys.take(places - 1).reshape(-1, picture.shape[1])
            )
        return snapped

    def _places_nearest(self, keys: NDArray[np.uint32]) -> NDArray[np.intp]:
        # |x - p|² less the |x|² that all p share. These are whole numbers, exact in float32.
        ours, theirs = (_picture(k[None])[0].astype(np.float32) for k in (self._keys, keys))
        squares, pieces = (ours**2).sum(axis=1), len(keys) * len(ours) // _SNAP_PAIRS + 1
        parts = np.array_split(theirs, pieces)
        return np.concatenate([(squares - part @ (2 * ours.T)).argmin(axis=1) for part in parts])

    def _runs(self, picture: Picture) -> tuple[NDArray[np.intp], Ids]:
        """Where each stretch of one colour within a row starts, and its id. Labels have few."""
        _check(picture)
        keys = _keys(picture)
        changes = np.empty(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=changes[1:])
        changes[:: picture.shape[1]] = True
        starts = np.flatnonzero(changes)
        places = np.searchsorted(self._keys, keys[starts]).clip(max=len(self) - 1)
        return starts, np.where(self._keys[places] == keys[starts], self._ids[places], UNKNOWN)


def _check(picture: Picture) -> None:
    if picture.shape[2:] != (3,) or picture.dtype != np.uint8 or not picture.size:
        raise InvalidError(f"a label image is (H, W, 3) uint8, not {picture.dtype} {picture.shape}")


def _keys(picture: Picture) -> NDArray[np.uint32]:
    """Each pixel as the number 0xRRGGBB, row after row."""
    keys: NDArray[np.uint32] = cv2.cvtColor(picture, cv2.COLOR_BGR2BGRA).view("<u4").ravel()
    keys &= 0xFFFFFF
    return keys


def _picture(keys: NDArray[np.uint32]) -> Picture:
    return cv2.cvtColor(keys[..., None].view(np.uint8), cv2.COLOR_BGRA2BGR)  # type: ignore[return-value]
