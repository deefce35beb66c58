"""What reading and writing MCAP share."""

import struct

import numpy as np
from fastcrc import crc32

MAGIC = b"\x89MCAP0\r\n"
PREFIX = struct.Struct("<BQ")
"""Of every record: its opcode, and the length of the rest."""
MESSAGE = np.dtype(
    [
        ("opcode", "u1"),
        ("length", "<u8"),
        ("channel", "<u2"),
        ("sequence", "<u4"),
        ("log_time", "<u8"),
        ("publish_time", "<u8"),
    ]
)
"""A message's record, up to its payload."""
CHUNK = struct.Struct("<QQQII")
"""A chunk's first and last time, size, CRC, and the length of its compression's name."""

# zlib's CRC-32, at five times zlib's speed.
checksum = crc32.iso_hdlc
