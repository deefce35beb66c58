"""Which importer a file is for: by its first bytes, and else by its name."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from sensorloop.formats.folders import PICTURE_SUFFIXES, RAW_SUFFIXES
from sensorloop.formats.importers.intake import Intake
from sensorloop.formats.importers.source import Source

HEAD_BYTES = 64 << 10
KNOWN = (
    "MCAP, ROS bags, pcap, candump, ASC, BLF, MDF, UBX, NMEA, OSI, video, pictures, CSV and NumPy"
)
ONE_CHANNEL = ("csv", "numpy", "osi", "pictures", "video")
"""The formats whose channel is named after the file."""

_MAGICS = {
    "mcap": rb"\x89MCAP0\r\n",
    "ros1": rb"#ROSBAG V",
    "ros2": rb"SQLite format 3\0",
    "pcap": rb"(\xd4\xc3|\x4d\x3c)\xb2\xa1|\xa1\xb2(\xc3\xd4|\x3c\x4d)|\n\r\r\n....(M<|\x1a\+)",
    "blf": rb"LOGG[\0-\xff]\0",
    "mdf": rb"MDF     |UnFinMF ",
    "numpy": rb"\x93NUMPY",
    "video": rb"....ftyp(?!heic|avif)|\x1a\x45\xdf\xa3|RIFF....AVI ",
}
# How a file of these can begin that is cut off within its magic number.
_OPENINGS = {
    "mcap": b"\x89",
    "ros1": b"#",
    "ros2": b"S",
    "pcap": b"\xd4\x4d\xa1\n",
    "blf": b"L",
    "mdf": b"MU",
}
_SUFFIXES = {
    "mcap": ".mcap",
    "ros1": ".bag",
    "ros2": ".db3",
    "pcap": ".pcap .pcapng",
    "asc": ".asc",
    "blf": ".blf",
    "mdf": ".mf4 .mdf",
    "gnss": ".ubx .nmea",
    "osi": ".osi",
    "csv": ".csv .tsv",
    "numpy": ".npy .npz",
    "video": ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .mpg .flv .h264 .264 .h265 .hevc .mjpeg",
    "pictures": " ".join((*PICTURE_SUFFIXES, *RAW_SUFFIXES)),
    "attachment": ".dbc",
}
_SIGNS = {
    "candump": rb"(?m)^(\xef\xbb\xbf)?[ \t]*(\([-\d .:]+\)[ \t]+\S+|v?can\d+)[ \t]+"
    rb"([RT]X . . +)?[0-9A-Fa-f]{3,8}(#| +\[)",
    "asc": rb"(?mi)^base\s+(hex|dec)\s+timestamps",
    "gnss": rb"\$[A-Z]{5},[ -)+-~]{0,100}\*[0-9A-F]{2}|(?s:\xb5b[\x01\x02\x05\x0a].{5,2000}?){3}",
}
_MODULES = {"asc": ("vector", "read_asc"), "blf": ("vector", "read_blf")}


def format_of(path: Path, head: bytes) -> str | None:
    """`head` is the start of the file."""
    by_name = next(
        (f for f, some in _SUFFIXES.items() if path.suffix.lower() in some.split()), None
    )
    if by_name == "pictures":
        # Headerless pixels can start with anything.
        return by_name
    by_magic = (name for name, magic in _MAGICS.items() if re.match(magic, head, re.DOTALL))
    by_sign = (name for name, sign in _SIGNS.items() if re.search(sign, head))
    found = next(by_magic, None)
    if (
        not found
        and by_name in _OPENINGS
        and (len(head) >= 16 or head[:1] not in _OPENINGS[by_name])
    ):
        return next(by_sign, None)
    return found or by_name or next(by_sign, None)


def importer(name: str) -> Callable[[Source, Intake], None]:
    """Loads only that format's libraries."""
    module, function = _MODULES.get(name, (name, "read"))
    read: Callable[[Source, Intake], None] = getattr(
        import_module(f"sensorloop.formats.importers.{module}"), function
    )
    return read
