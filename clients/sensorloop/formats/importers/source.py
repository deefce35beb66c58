"""A file or folder to import, and what cannot be told from it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sensorloop.channel import MAX_NAME_LENGTH


@dataclass(frozen=True)
class Source:
    path: Path
    offset_ns: int = 0
    """Added to all its times."""
    name: str = ""
    """Of its channel; where it has several, what their names start with."""
    rate_hz: float | None = None
    """Of pictures, or of a video in place of its own times."""
    time_column: str = ""
    """Of a table: a name, or a number from 0."""
    time_format: str = ""
    """Of that column: s, ms, us, ns, or a pattern for `strptime`."""
    raw_layout: str = ""
    """Of Bayer files whose names do not say it, such as 1920x1080_rggb_12bit."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    @property
    def stem(self) -> str:
        """The name of its only channel."""
        path = Path(os.path.abspath(self.path))  # noqa: PTH100 (a link keeps its own name)
        return as_name(self.name or (path.name if path.is_dir() else path.stem))

    def named(self, name: str) -> str:
        """The name of one of its channels."""
        return as_name(f"{self.name.rstrip('/')}/{name.lstrip('/')}" if self.name else name)


def as_name(text: str) -> str:
    """`text` with _ for what a channel's name cannot have, and room for a number."""
    text = "".join(c if c.isprintable() else "_" for c in re.sub(r"[*?[]", "_", text))
    return text[: MAX_NAME_LENGTH - 8] or "_"
