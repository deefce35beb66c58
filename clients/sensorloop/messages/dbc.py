"""DBC files: reading them, and how they travel with the CAN channels that they explain."""

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from sensorloop.channel import Channel, Schema
from sensorloop.errors import InvalidError, LimitError
from sensorloop.extras import extra
from sensorloop.layouts import holds_frames

if TYPE_CHECKING:
    from cantools.database.can import Message

    from sensorloop.rec.annotations import Attachment

MAX_DBC_BYTES = 16 << 20
# As a schema's data, several files have a zero byte between them.
PLAIN, PACKED = "dbc", "dbc+zlib"
MAX_PLAIN_BYTES = 256 << 10
# cantools spends time and memory on each bit of a message, and on each page of a multiplexer.
MAX_MESSAGE_BYTES, MAX_PAGES = 4096, 1 << 17

_MESSAGE = re.compile(r"\bBO_\s+\d+\s+(\w+)\s*:\s*(\S+)")
_SIGNAL = re.compile(r"\bSG_\s+(\w+)(?:\s+\w+)?\s*:\s*([^\s|]+)\s*\|\s*([^\s@]+)\s*@")
_PAGES = re.compile(r"\bSG_MUL_VAL_\s+\d+\s+\w+\s+\w+([-\d\s,]*)")


def is_dbc(name: str) -> bool:
    return name.lower().endswith(".dbc")


def with_dbcs(
    channel: Channel, attachments: Iterable["Attachment"], names: Iterable[str]
) -> Channel:
    """A CAN channel with the DBCs that apply to it as its schema; `names` are of all channels.

    A file that is named after a channel, as can0.dbc after can0 or car/can0, is for that alone.
    """
    if channel.schema or not holds_frames(channel):
        return channel
    own = PurePosixPath(channel.name).name
    others = {PurePosixPath(name).name for name in names} - {own}
    files = {
        file.name: file.content
        for file in attachments
        if is_dbc(file.name) and PurePosixPath(file.name).stem not in others
    }
    if not files:
        return channel
    name, data = ", ".join(files), b"\0".join(text.replace(b"\0", b"") for text in files.values())
    if len(data) <= MAX_PLAIN_BYTES:
        return replace(channel, schema=Schema(name, PLAIN, data))
    with suppress(LimitError):
        return replace(channel, schema=Schema(name, PACKED, zlib.compress(data)))
    # The frames still play, and whoever asks for their signals is told why there are none.
    return replace(channel, schema=Schema(name, PACKED))


def messages_in(schema: Schema) -> list["Message"]:
    name, encoding, data = schema
    if encoding == PACKED:
        if not data:
            raise LimitError(f"{name}: over 1 MiB when compressed, too much for a channel to carry")
        try:
            data = zlib.decompressobj().decompress(data, MAX_DBC_BYTES + 1)
        except zlib.error as error:
            raise InvalidError(f"{name} is no DBC: {error}") from None
    _check_size(name, data)
    return [message for text in data.split(b"\0") for message in read_dbc(name, text)]


@lru_cache(maxsize=8)
def read_dbc(name: str, content: bytes) -> list["Message"]:
    with extra("can", "reading a DBC"):
        import cantools.database
    _check_size(name, content)
    database = cantools.database.Database(strict=False)
    try:
        # Names are ASCII, so it does not matter what a comment is written in.
        _check_numbers(text := content.decode("utf-8-sig", "replace"))
        database.add_dbc_string(text)
    except Exception as error:
        # Its parser raises whatever it runs into.
        raise InvalidError(f"{name} is no DBC: {error!s:.200}") from None
    return database.messages


def _check_numbers(text: str) -> None:
    for name, size in _MESSAGE.findall(text):
        if size.isdecimal() and int(size) > MAX_MESSAGE_BYTES:
            raise ValueError(f"{name} has more than {MAX_MESSAGE_BYTES} bytes")
    for name, *bits in _SIGNAL.findall(text):
        if not all(n.isdecimal() and int(n) <= 8 * MAX_MESSAGE_BYTES for n in bits):
            raise ValueError(f"{name} lies outside any message")
    ranges = re.findall(r"\b(\d+)\s*-\s*(\d+)", " ".join(_PAGES.findall(text)))
    if sum(abs(int(last) - int(first)) + 1 for first, last in ranges) > MAX_PAGES:
        raise ValueError(f"its multiplexers have more than {MAX_PAGES} pages")


def _check_size(name: str, content: bytes) -> None:
    if len(content) > MAX_DBC_BYTES:
        raise LimitError(f"{name} is over the limit of {MAX_DBC_BYTES} bytes")
