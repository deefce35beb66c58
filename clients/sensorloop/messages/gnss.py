"""What a GNSS receiver says: UBX, NMEA and RTCM messages, through pyubx2."""

import math
from typing import Any

from sensorloop.errors import DecodeError
from sensorloop.extras import extra

with extra("gnss", "decoding GNSS messages"):
    from pynmeagps.nmeareader import NMEAReader
    from pyrtcm.rtcmreader import RTCMReader
    from pyubx2.ubxreader import UBXReader

_READERS: dict[str, Any] = {"ubx": UBXReader, "nmea": NMEAReader, "rtcm": RTCMReader}
# UBX's kinds of fix that are a position: 2D, 3D, and with dead reckoning.
_FIXES = (2, 3, 4)


def read(protocol: str, payload: memoryview) -> Any:
    try:
        if parsed := _READERS[protocol].parse(bytes(payload)):
            return parsed
        cause = "its type is unknown"
    except Exception as error:
        # Each parser has several errors of its own, and lets Python's through.
        cause = f"{error!s:.200}"
    raise DecodeError(f"the payload is no {protocol.upper()} message: {cause}")


def values_of(message: Any) -> dict[str, Any]:
    """Such as GNGGA.lat. An empty field is left out."""
    kind, fields = message.identity, vars(message).items()
    return {f"{kind}.{name}": value for name, value in fields if name[0] != "_" and value != ""}


def position_in(message: Any) -> tuple[float, float, float] | None:
    """Latitude, longitude and m above sea level, if it is a GGA or a NAV-PVT with a fix."""
    if message.identity == "NAV-PVT" and message.gnssFixOk and message.fixType in _FIXES:
        return message.lat, message.lon, message.hMSL / 1000
    if message.identity.endswith("GGA") and getattr(message, "quality", 0):
        latitude, longitude, altitude = (getattr(message, n, "") for n in ("lat", "lon", "alt"))
        if "" not in (latitude, longitude):
            return (
                float(latitude),
                float(longitude),
                math.nan if altitude == "" else float(altitude),
            )
    return None
