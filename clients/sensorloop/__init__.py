"""Publish, subscribe to, record and read sensor data."""

from importlib import import_module
from typing import TYPE_CHECKING

from sensorloop.errors import (
    AccessError,
    CodecError,
    ConflictError,
    DamagedError,
    DecodeError,
    Error,
    InvalidError,
    LimitError,
    NotFoundError,
    StorageError,
    UnavailableError,
    WaitError,
    WrongKeyError,
)

if TYPE_CHECKING:
    from sensorloop import aio
    from sensorloop.bus.connection import Connection, connect
    from sensorloop.bus.publisher import Publisher
    from sensorloop.bus.subscription import Subscription
    from sensorloop.channel import Calibration, Channel, Schema, Tensor
    from sensorloop.formats.exporting import export
    from sensorloop.formats.importers.source import Source
    from sensorloop.formats.importing import import_files
    from sensorloop.join import Joined
    from sensorloop.lidar.sweeps import sweeps
    from sensorloop.media.palette import Palette
    from sensorloop.rec.annotations import Attachment, Mark
    from sensorloop.rec.keys import load_key
    from sensorloop.rec.recording import Recording
    from sensorloop.rec.writer import Writer
    from sensorloop.sample import Flag, Sample

__all__ = [
    "AccessError",
    "Attachment",
    "Calibration",
    "Channel",
    "CodecError",
    "ConflictError",
    "Connection",
    "DamagedError",
    "DecodeError",
    "Error",
    "Flag",
    "InvalidError",
    "Joined",
    "LimitError",
    "Mark",
    "NotFoundError",
    "Palette",
    "Publisher",
    "Recording",
    "Sample",
    "Schema",
    "Source",
    "StorageError",
    "Subscription",
    "Tensor",
    "UnavailableError",
    "WaitError",
    "Writer",
    "WrongKeyError",
    "aio",
    "connect",
    "export",
    "import_files",
    "load_key",
    "sweeps",
]
__version__ = "0.1.0"

# Loaded on first use: a program that only reads files never starts gRPC, and --help loads neither.
_MODULES = {
    "Attachment": "rec.annotations",
    "Calibration": "channel",
    "Channel": "channel",
    "Connection": "bus.connection",
    "Flag": "sample",
    "Joined": "join",
    "Mark": "rec.annotations",
    "Palette": "media.palette",
    "Publisher": "bus.publisher",
    "Recording": "rec.recording",
    "Sample": "sample",
    "Schema": "channel",
    "Source": "formats.importers.source",
    "Subscription": "bus.subscription",
    "Tensor": "channel",
    "Writer": "rec.writer",
    "connect": "bus.connection",
    "export": "formats.exporting",
    "import_files": "formats.importing",
    "load_key": "rec.keys",
    "sweeps": "lidar.sweeps",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "aio":
            return import_module("sensorloop.aio")
        if name not in _MODULES:
            raise AttributeError(f"module 'sensorloop' has no attribute {name!r}")
        return getattr(import_module(f"sensorloop.{_MODULES[name]}"), name)
