"""What a check is given, and what it gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sensorloop import Connection
from sensorloop_runtime.config import Settings

Verdict = Literal["ok", "advice", "problem"]


@dataclass(frozen=True)
class Patient:
    settings: Settings
    disk_seconds: float = 0
    needed_gb_per_s: float | None = None
    root: Path = Path("/")
    """Where /proc and /sys are."""
    loop: Connection | None = None
    """The services, if they run."""
    refusal: str = ""
    """Why a bus that runs has not let us in."""

    def read(self, path: str) -> str:
        """One of the kernel's files; empty where this kernel has none."""
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return ""


@dataclass(frozen=True)
class Finding:
    """A `problem` keeps something from working. `advice` is for those who need the utmost."""

    check: str
    verdict: Verdict
    detail: str
    cure: str = ""


Check = Callable[[Patient], Iterable[Finding]]
