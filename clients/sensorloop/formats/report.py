"""What a conversion did, and what it left out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Skipped(NamedTuple):
    source: str
    """The file on import, and the channel on export."""
    what: str
    """In the plural, as in "3 frames that are cut off"."""


@dataclass
class Report:
    channels: Counter[str] = field(default_factory=Counter)
    """The samples that were converted, by channel."""
    skipped: Counter[Skipped] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    """What was assumed or changed."""
    files: list[str] = field(default_factory=list)
    """What was written."""

    @property
    def samples(self) -> int:
        return self.channels.total()

    def as_dict(self) -> dict[str, Any]:
        return {
            "files": self.files,
            "samples": self.samples,
            "channels": [{"name": name, "count": count} for name, count in self.channels.items()],
            "skipped": [key._asdict() | {"count": count} for key, count in self.skipped.items()],
            "notes": self.notes,
        }

    def skip(self, source: str, what: str, count: int = 1) -> None:
        if count > 0:
            self.skipped[Skipped(source, what)] += int(count)
