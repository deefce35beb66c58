"""Pictures and Bayer RAW files, a channel for each size and format among them."""

import re
import struct
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

from sensorloop.channel import Channel
from sensorloop.encodings import BAYER, MAX_PAYLOAD_BYTES
from sensorloop.errors import InvalidError
from sensorloop.formats.folders import RAW_SUFFIXES
from sensorloop.formats.footage import DEFAULT_RATE_HZ, channel_for
from sensorloop.formats.importers.intake import Inlet, Intake
from sensorloop.formats.importers.source import Source
from sensorloop.formats.parallel import in_parallel
from sensorloop.media.decode import decode_still

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_START_OF_FRAME = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def read(source: Source, intake: Intake) -> None:
    read_files(source, [source.path], intake)


def read_files(source: Source, files: Sequence[Path], intake: Intake) -> None:
    """The n-th file is at n over the rate."""
    rate_hz, done = source.rate_hz or DEFAULT_RATE_HZ, 0
    inlets: dict[Channel, Inlet] = {}
    faulty = None
    blank = Channel(source.stem, "raw", rate_hz=rate_hz)

    def load(path: Path) -> tuple[int, tuple[Channel, bytes] | None]:
        if (size := path.stat().st_size) > MAX_PAYLOAD_BYTES:
            return size, None
        if path.suffix.lower() in RAW_SUFFIXES:
            return size, _mosaic(blank, path, source.raw_layout)
        return size, _picture(blank, path.read_bytes())

    for number, (size, found) in enumerate(in_parallel(load, files)):
        intake.reached(done := done + size)
        if not found:
            intake.skip("pictures that are damaged, cut off, too large or of an unknown layout")
            faulty = faulty or files[number]
            continue
        channel, payload = found
        if channel not in inlets:
            inlets[channel] = intake.inlet(channel)
        intake.add(inlets[channel], round(number * 10**9 / Fraction(rate_hz)), payload)
    if faulty and not inlets:
        raise InvalidError(f"{faulty} is damaged, or has not the size that its layout implies")
    if faulty:
        intake.note(f"the first picture that is left out is {faulty.name}")


def _picture(blank: Channel, data: bytes) -> tuple[Channel, bytes] | None:
    """JPEG and PNG files as they are, and the pixels of others."""
    try:
        if data.startswith(_PNG):
            encoding, (width, height) = "png", struct.unpack_from(">II", data, 16)
            whole = data.rfind(b"IEND") > 0
        elif data.startswith(_JPEG):
            at = 2
            while data[at + 1] not in _START_OF_FRAME:
                at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])
            encoding, (height, width) = "jpeg", struct.unpack_from(">HH", data, at + 5)
            whole = data.rfind(b"\xff\xd9") > at
        elif data and (pixels := decode_still(data)) is not None:
            return channel_for(blank.name, pixels, blank.rate_hz), pixels.tobytes()
        else:
            return None
    except (struct.error, IndexError, KeyError):
        return None
    return (_camera(blank, encoding, width, height), data) if whole else None


def _mosaic(blank: Channel, path: Path, given: str) -> tuple[Channel, bytes] | None:
    """The layout is in `given`, in the file's name, or in its folder's."""
    words = f"{given} {path.stem} {path.absolute().parent.name}".lower()
    size = re.search(r"(\d{1,5})x(\d{1,5})", words)
    order = re.search(r"rggb|bggr|grbg|gbrg", words)
    if not (size and order):
        lacks = "order of colours" if size else "size"
        raise InvalidError(
            f"the name of {path} does not give its {lacks}; say it like "
            "--raw-layout 1920x1080_rggb_12bit"
        )
    depth = re.search(r"(?<!\d)(8|1[0246]) ?-?bit|(?:raw|rggb|bggr|grbg|gbrg)(8|1[0246])", words)
    width, height, data = int(size[1]), int(size[2]), path.read_bytes()
    bits = int(depth[1] or depth[2]) if depth else 0
    for encoding, mosaic in BAYER.items():
        if mosaic.order == order[0] and len(data) * 8 == width * height * mosaic.bits:
            return _camera(blank, encoding, width, height, bits * (bits < mosaic.bits)), data
    return None


@lru_cache(maxsize=16)
def _camera(blank: Channel, encoding: str, width: int, height: int, bits: int = 0) -> Channel:
    return Channel.of(
        blank, encoding=encoding, kind="camera", width=width, height=height, bit_depth=bits
    )
