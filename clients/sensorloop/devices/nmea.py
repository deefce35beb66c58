"""GNSS fixes as NMEA 0183 sentences."""

import math
import operator
from datetime import UTC, datetime, timedelta
from functools import reduce

from sensorloop.layouts import fix_dtype
from sensorloop.sample import Sample

# UTC at each clock's zero, with the leap seconds as they have been since 2017.
EPOCHS = {
    "gps": datetime(1980, 1, 6, tzinfo=UTC) - timedelta(seconds=18),
    "ptp": datetime(1970, 1, 1, tzinfo=UTC) - timedelta(seconds=37),
}
KNOT = 1852 / 3600


def sentences_of(sample: Sample) -> bytes:
    """GGA and RMC for each fix. A clock that is not tied to UTC gives way to the host's."""
    names = fix_dtype(sample.info).names or ()
    if epoch := EPOCHS.get(sample.info.clock):
        utc = epoch + timedelta(microseconds=sample.time_ns // 1000)
    else:
        utc = datetime.fromtimestamp(sample.publish_ns / 1e9, UTC)
    at = f"{utc:%H%M%S}.{utc.microsecond // 1000:03}"
    lines = []
    for values in sample.array().tolist():
        fix = dict(zip(names, values, strict=True))
        valid = abs(fix["latitude"]) <= 90 and abs(fix["longitude"]) <= 180
        place = ",,,"
        if valid:
            place = f"{_angle(fix['latitude'], 2, 'NS')},{_angle(fix['longitude'], 3, 'EW')}"
        altitude, speed, course = (fix.get(n, math.nan) for n in ("altitude", "speed", "course"))
        motion = f"{_number(speed / KNOT)},{_number(course % 360)}"
        status, mode = "AA" if valid else "VN"
        lines.append(f"GPGGA,{at},{place},{valid:d},,,{_number(altitude)},M,,M,,")
        lines.append(f"GPRMC,{at},{status},{place},{motion},{utc:%d%m%y},,,{mode}")
    return b"".join(b"$%s*%02X\r\n" % (b, reduce(operator.xor, b)) for b in map(str.encode, lines))


def _angle(degrees: float, digits: int, sides: str) -> str:
    whole, millionths = divmod(round(abs(degrees) * 60e6), 60_000_000)
    return f"{whole:0{digits}}{millionths / 1e6:09.6f},{sides[degrees < 0]}"


def _number(value: float) -> str:
    return f"{value:.2f}" if math.isfinite(value) else ""
