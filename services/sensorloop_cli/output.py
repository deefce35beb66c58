"""Tables, JSON and progress. Users' text is shown as text, whatever it holds."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console

if TYPE_CHECKING:
    from rich.table import Table

    from sensorloop.channel import Channel
    from sensorloop.v1.encoder_pb2 import Backend


# Rich takes a millisecond to lay out a row.
MOST_FOLDED_ROWS = 200


def printable(text: str) -> str:
    """`text` on one line, with escapes for what would steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def note(text: str) -> None:
    """For the user, apart from the result."""
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A header that starts with > has its column on the right."""
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(
            Text(printable(h.lstrip(">"))),
            justify="right" if h.startswith(">") else "left",
            overflow="fold",
        )
        for h in headers
    ]
    made = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        made.add_row(*(Text(printable(str(cell))) for cell in row))
    return made


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """On a terminal, a short table is folded to the width. Any other has a line for each row."""
    console, rows = Console(), list(rows)
    if console.is_terminal and len(rows) <= MOST_FOLDED_ROWS:
        console.print(table(headers, rows))
    else:
        print("\n".join(lines_of(headers, rows)))


def lines_of(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """One for the headers, and one for each row."""
    columns = []
    for cells in zip_longest(headers, *rows, fillvalue=""):
        header, *texts = (printable(str(cell)) for cell in cells)
        texts.insert(0, header.lstrip(">"))
        lengths = list(map(cell_len, texts))
        width, right = max(lengths), header.startswith(">")
        gaps = (" " * (width - length) for length in lengths)
        columns.append([g + t if right else t + g for t, g in zip(texts, gaps, strict=True)])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def describe(channel: "Channel") -> dict[str, Any]:
    names = (
        "name",
        "encoding",
        "kind",
        "clock",
        "rate_hz",
        "simulated",
        "latched",
        "width",
        "height",
    )
    fields = {name: getattr(channel, name) for name in names}
    return fields | {
        "schema": channel.schema and channel.schema.name,
        "metadata": dict(channel.metadata),
    }


def encoding_text(channel: "Channel") -> str:
    size = f"{channel.width}x{channel.height}" if channel.width else ""
    details = channel.pixel_format, size, channel.schema.name if channel.schema else ""
    return " ".join(filter(None, (channel.encoding, *details)))


def backend_text(backend: "Backend") -> str:
    return (
        f"on NVENC, GPU {backend.gpu}"
        if backend.name == "nvenc"
        else f"in software: {backend.detail}"
    )


def size_text(size: float) -> str:
    from rich.filesize import decimal

    return decimal(round(size))


@contextmanager
def progress(task: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Shows a bar, on a terminal only. The function that it gives advances the bar."""
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task(escape(printable(task)), total=total)
        yield lambda step: bars.advance(bar, step)
