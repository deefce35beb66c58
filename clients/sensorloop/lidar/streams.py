"""Telling from its first datagram what a UDP stream holds."""

import json
from typing import Any

from sensorloop.channel import Channel
from sensorloop.errors import InvalidError

VELODYNE_BYTES = 1206
OUSTER_PORT = 7502
# The smallest of Ouster's lidar packets has more, and its IMU packets have less.
LEAST_OUSTER_BYTES = 1000


def udp_channel(
    name: str,
    first: bytes | memoryview,
    source: str,
    destination: str,
    ouster: str = "",
    **fields: Any,
) -> Channel:
    """The channel of the datagrams from `source` to `destination`, both HOST:PORT.

    `ouster` is the metadata of an Ouster sensor, as JSON. It goes to the stream of its lidar port.
    """
    metadata = {"udp_source": source, "udp_destination": destination}
    port = destination.rpartition(":")[2]
    if is_velodyne(first):
        metadata["packets"] = "velodyne"
    elif len(first) >= LEAST_OUSTER_BYTES and port == str(ouster_port(ouster)):
        metadata |= {"packets": "ouster"} | ({"ouster": ouster} if ouster else {})
    fields = {"kind": "lidar" if "packets" in metadata else "other", **fields}
    return Channel(name, "raw", **fields | {"metadata": metadata | fields.get("metadata", {})})


def is_velodyne(datagram: bytes | memoryview) -> bool:
    """A data packet's blocks of 100 bytes start with 0xFF; the last four may be left empty."""
    return len(datagram) == VELODYNE_BYTES and datagram[:800:100] == b"\xff" * 8


def ouster_port(metadata: str) -> int:
    """The port of its lidar packets. It raises for what is no Ouster's metadata."""
    if not metadata:
        return OUSTER_PORT
    try:
        sensor = json.loads(metadata)
        # Firmware 2.4 moved everything one level down.
        _ = sensor.get("beam_intrinsics", sensor)["beam_altitude_angles"]
        return int(sensor.get("config_params", sensor).get("udp_port_lidar") or OUSTER_PORT)
    except json.JSONDecodeError as error:
        raise InvalidError(f"the Ouster's metadata is no JSON: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InvalidError(
            "this is not an Ouster sensor's metadata, which is JSON with beam_altitude_angles"
        ) from None
