"""Keeping text text in a spreadsheet: an apostrophe before what would be a formula or a number."""

import re

_RISKY = re.compile(r"'*(?:[\t\r\n]|\s*[-=+@\uff0b\uff0d\uff1d\uff20]|\s*[\d.][-+\d.,:/%eE ]*\Z)")


def guarded(text: str) -> str:
    return f"'{text}" if _RISKY.match(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _RISKY.match(cell) else cell
