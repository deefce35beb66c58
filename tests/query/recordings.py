"""Small recordings, and what expressions make of them."""

import json

import numpy as np

from sensorloop import Channel, Recording, Writer
from sensorloop.layouts import CAN
from sensorloop.query import Expression

MS = 10**6
DBC = b"""BO_ 256 WHEELS: 8 X
 SG_ SPEED : 0|16@1+ (0.5,0) [0|0] "" X
 SG_ COUNTER : 16|8@1+ (1,0) [0|0] "" X
BO_ 257 PAGES: 8 X
 SG_ PAGE M : 0|8@1+ (1,0) [0|0] "" X
 SG_ BRAKE m1 : 8|8@1+ (1,0) [0|0] "" X
"""


def record(path, *tracks, dbc=None, flush_every=0):
    """A track is a channel, its payloads, and their times unless those are 0, 1, 2 ms and so on."""
    with Writer(path, seal=False) as out:
        if dbc:
            out.attach("car.dbc", dbc)
        for channel, payloads, *times in tracks:
            sender = out.channel(channel)
            for n, payload in enumerate(payloads):
                sender.send(payload, time_ns=int(times[0][n]) if times else n * MS)
                if flush_every and n % flush_every == 0:
                    out.flush()
    return Recording(path)


def documents(name, messages, *times):
    return Channel(name, "json"), [json.dumps(each).encode() for each in messages], *times


def records(name, table, *times, **fields):
    channel = Channel(name, "struct", dtype=table[0].dtype, **fields)
    return channel, [row.tobytes() for row in table], *times


def frames(*rows):
    return np.array([(id, len(data), 0, list(data.ljust(8, b"\0"))) for id, data in rows], CAN)


def values(recording, text, **bounds):
    """None for what is missing."""
    return [
        value if known else None
        for chunk in Expression(text).over(recording, **bounds)
        for value, known in zip(chunk.values.tolist(), chunk.known.tolist(), strict=True)
    ]
