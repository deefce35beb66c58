"""Palette files: AirSim's seg_rgbs.txt, and JSON."""

import json
import re
from pathlib import Path
from typing import Any

from sensorloop.errors import InvalidError, LimitError, file_errors

MAX_FILE_BYTES = 128 << 20

Color = list[int]

_HEX = re.compile(r"#?([0-9a-fA-F]{6})")
# An id and then three numbers, bracketed or not, with any of the separators that people use.
_GAP = r"""[\s,;:=|"']"""
_NUMBER = r"(\d{1,9})"
_ROW = re.compile(
    rf"{_GAP}*{_NUMBER}(?:{_GAP}+|{_GAP}*[\[(]\s*){_NUMBER}{_GAP}+{_NUMBER}{_GAP}+{_NUMBER}"
    rf"\s*[\])]?{_GAP}*(#.*)?",
    re.ASCII,
)
# A heading that puts the columns in another order.
_OTHER_ORDER = re.compile(r"\bb(lue)?\W+g(reen)?\W+r(ed)?\b|\bb(lue)?\W+(id|index)\b|\bbgr\b", re.I)
_BLANK = re.compile(f"{_GAP}*(#.*)?")


def read_palette(path: Path) -> tuple[dict[int, Color], dict[int, str]]:
    """Colours as R, G, B by id, and the names of those ids that have one."""
    with file_errors(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise LimitError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes")
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidError("it is not UTF-8 text") from None
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[["))
    entries = _json_entries(text) if is_json else _text_entries(text)
    colors: dict[int, Color] = {}
    for id_, color, _ in entries:
        if colors.setdefault(id_, color) != color:
            raise InvalidError(f"the id {id_} has two colours")
    return colors, {id_: name for id_, _, name in entries if name}


def parse_color(value: object) -> Color:
    """From "#rrggbb", or from three numbers."""
    if isinstance(value, str) and (match := _HEX.fullmatch(value.strip())):
        return list(bytes.fromhex(match[1]))
    if isinstance(value, list) and len(value) == 3 and all(type(part) is int for part in value):
        return value
    raise InvalidError(f'{value!r:.60} is no colour; write "#rrggbb" or [r, g, b]')


def _text_entries(text: str) -> list[tuple[int, Color, str]]:
    entries: list[tuple[int, Color, str]] = []
    for number, line in enumerate(text.replace("\xa0", " ").splitlines(), 1):
        if row := _ROW.fullmatch(line):
            id_, *color = map(int, row.groups()[:4])
            entries.append((id_, color, ""))
        elif not _BLANK.fullmatch(line):
            # A title or a heading may stand above, but nothing that could be a mistyped row.
            if entries or re.match(r"\W*\d+\W+\d+\W+\d", line):
                raise InvalidError(f"line {number} is not like `4  [r, g, b]`: {line!r:.60}")
            if _OTHER_ORDER.search(line):
                raise InvalidError(f"line {number}: the columns have to be id, R, G, B")
    return entries


def _json_entries(text: str) -> list[tuple[int, Color, str]]:
    try:
        # Objects as tuples of pairs, so that a key that is given twice is seen.
        content = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"it is not valid JSON: {error}") from None
    if not isinstance(content, list | tuple):
        raise InvalidError("it has to hold a list or an object of colours")
    items: Any = content if isinstance(content, tuple) else (("", item) for item in content)
    entries = []
    for place, (key, value) in enumerate(items):
        numbered = key.strip().isdecimal() and len(key) < 10
        fields: dict[str, Any] = {"id": int(key)} if numbered else {"id": place, "name": key}
        given = value if isinstance(value, tuple) else [("color", value)]
        fields |= {name.lower().replace("colour", "color"): field for name, field in given}
        if type(fields["id"]) is not int:
            raise InvalidError(f"{fields['id']!r:.60} is no id")
        entries.append(
            (fields["id"], parse_color(fields.get("color")), str(fields.get("name", "")))
        )
    return entries
