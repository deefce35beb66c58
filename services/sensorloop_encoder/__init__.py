"""The encoder: camera frames in, compressed packets out. It also works in the caller's process."""

from sensorloop_encoder.encoder import Encoder, Stream
from sensorloop_encoder.session import Packet

__all__ = ["Encoder", "Packet", "Stream"]
