"""Which files of a folder are frames, in which order, and how far apart."""

import re
from pathlib import Path

from sensorloop.errors import InvalidError

PICTURE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"),
    *(".webp", ".exr", ".pgm", ".ppm"),
)
RAW_SUFFIXES = (".raw", ".bayer")


def naturally(file: Path) -> list[str | int]:
    """A key that sorts 2 before 10."""
    return [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", file.name.lower())]


def check_rate(rate_hz: float | None) -> None:
    if rate_hz is not None and not 0.001 <= rate_hz <= 10_000:
        raise InvalidError(f"the frame rate is from 0.001 to 10000, not {rate_hz:g}")


def is_recording(path: Path) -> bool:
    return path.suffix.lower() == ".rec" or any(path.glob("*.rec"))
