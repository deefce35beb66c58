"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.errors import InvalidError

_MISSING = {"", "-", "na", "n/a", "#n/a", "null", "none"}
_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2019": " ", "'": " "})
_SPACED = re.compile(r"[-+]?\d{1,3}( \d{3})+([.,]\d*)?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?")
    for mark, other in (".,", ",.")
}
_DECIMAL = {mark: re.compile(rf"[-+]?\d*\{mark}\d+([eE][-+]?\d+)?") for mark in ".,"}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)


class Numbers:
    """For one file, which has one decimal mark."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self.mark = ""
        """Empty until a cell has shown it."""

    def settle(self, cells: Iterable[str]) -> None:
        """Looks for the mark in a piece of the file."""
        if self.mark:
            return
        shown, unclear = set(), ""
        for cell in map(str.strip, cells):
            for mark, other in (".,", ",.") if "," in cell or "." in cell else ():
                grouped = _GROUPED[mark].fullmatch(cell := cell.translate(_SIGNS).replace(" ", ""))
                if grouped and not _DECIMAL[mark].fullmatch(cell):
                    shown.add(other)
                elif grouped:
                    unclear = cell if mark == "," else unclear
                elif _DECIMAL[mark].fullmatch(cell):
                    shown.add(mark)
        if unclear and not shown and self._delimiter != ";":
            raise InvalidError(
                f"the comma in {unclear} may mark decimals or thousands; write decimal points"
            )
        self.mark = "".join(sorted(shown)) or ("," if unclear else "")

    def plain(self, cell: str) -> str | None:
        """As Python spells it; None if it is text."""
        if cell.startswith("'"):
            return None
        cell = cell.translate(_SIGNS).strip()
        if cell.lower() in _MISSING:
            return "nan"
        if _SPACED.fullmatch(cell):
            cell = cell.replace(" ", "")
        if self.mark in (",", ".") and _GROUPED[other := ",."[self.mark == ","]].fullmatch(cell):
            cell = cell.replace(other, "")
        cell = cell.replace(",", ".") if "," in self.mark else cell
        return cell if _NUMBER.fullmatch(cell) else None

    def column(self, cells: Sequence[str], dtype: type) -> tuple[NDArray[Any], list[int]]:
        """The numbers, with NaN for the rest, and the places of the cells that are text."""
        joined = "".join(cells)
        if "_" not in joined and not (self.mark == "," and "." in joined):
            try:
                simple = [c.replace(",", ".") for c in cells] if self.mark == "," else cells
                return np.array([cell.strip() or "nan" for cell in simple], dtype), []
            except ValueError:
                pass
        known = {cell: self.plain(cell) for cell in set(cells)}
        text = [place for place, cell in enumerate(cells) if known[cell] is None]
        return np.array([known[cell] or "nan" for cell in cells], dtype), text
