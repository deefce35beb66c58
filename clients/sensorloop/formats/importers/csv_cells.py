"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.errors import InvalidError

_MISSING = re.compile(r"|-|n/?a|null|none|#[a-z/0]+[!?]?", re.I)
_SIGNS = str.maketrans({"\u2212": "-", "\u2019": " ", "'": " "})
_ACCOUNTING = re.compile(r"\(([\d., ]+)\)|([\d., ]+)-")
_SPACED = re.compile(r"[-+]?\d{1,3}( \d{3})+([.,]\d*)?")
_OTHER = {".": ",", ",": "."}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?")
    for mark, other in _OTHER.items()
}
_DECIMAL = {mark: re.compile(rf"[-+]?\d*\{mark}\d+([eE][-+]?\d+)?") for mark in _OTHER}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)


class Numbers:
    """For one file. Its other cells decide whether 1,234 is more than a thousand."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self.mark = ""
        """The decimal mark, or both; empty until a cell has shown it."""

    def settle(self, columns: Iterable[Sequence[str]]) -> None:
        """Looks for the mark in a piece of the file."""
        if self.mark:
            return
        shown, unclear = set(), ""
        for cells in columns:
            joined = "".join(cells)
            for cell in map(_tidy, cells) if "," in joined or "." in joined else ():
                if marks := _marks_in(cell):
                    if len(marks) == 1:
                        shown.add(marks)
                        break
                    unclear = cell if "," in cell else unclear
        if unclear and not shown and self._delimiter != ";":
            raise InvalidError(
                f"the comma in {unclear} may mark decimals or thousands; write decimal points"
            )
        self.mark = "".join(sorted(shown)) or ("," if unclear else "")

    def plain(self, cell: str) -> str | None:
        """As Python spells it; None if it is text."""
        if cell.startswith("'"):
            return None
        if _MISSING.fullmatch(cell := _tidy(cell)):
            return "nan"
        if len(mark := _marks_in(cell)) == 2:
            mark = self.mark if self.mark in _OTHER else "," if "," in cell else "."
        if mark:
            cell = cell.replace(_OTHER[mark], "").replace(mark, ".")
        return cell if _NUMBER.fullmatch(cell) else None

    def column(self, cells: Sequence[str], dtype: type) -> tuple[NDArray[Any], list[int]]:
        """The numbers, with NaN for the rest, and the places of the cells that are text."""
        joined = "".join(cells)
        if "_" not in joined and not (self.mark == "," and "." in joined):
            simple = [c.replace(",", ".") for c in cells] if self.mark == "," else cells
            with suppress(ValueError):
                if dtype is float and all(simple):
                    return np.fromiter(map(float, simple), float, len(simple)), []
                return np.array([cell.strip() or "nan" for cell in simple], dtype), []
        known = {cell: self.plain(cell) for cell in set(cells)}
        text = [place for place, cell in enumerate(cells) if known[cell] is None]
        return np.array([known[cell] or "nan" for cell in cells], dtype), text


def _tidy(cell: str) -> str:
    """In ASCII, with a minus in front, and with no spaces between the thousands."""
    cell = unicodedata.normalize("NFKC", cell).translate(_SIGNS).strip()
    if negative := _ACCOUNTING.fullmatch(cell):
        cell = f"-{negative[1] or negative[2]}"
    return cell.replace(" ", "") if _SPACED.fullmatch(cell) else cell


def _marks_in(cell: str) -> str:
    """The decimal marks with which it would be a number, if it has a comma or a point."""
    return "".join(
        mark
        for mark, other in _OTHER.items()
        if _DECIMAL[mark].fullmatch(cell) or _GROUPED[other].fullmatch(cell)
    )
