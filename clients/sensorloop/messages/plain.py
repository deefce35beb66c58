"""Named values as JSON can hold them."""

import json
import math
from typing import Any

import numpy as np
import orjson

from sensorloop.errors import DecodeError

# More than protobuf allows, and well within Python's stack.
MAX_DEPTH = 256


def plain(value: Any, most: int | None = None, depth: int = 0) -> Any:
    """NaN and infinity become None, and bytes hex. A list of over `most` items becomes its size."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int | str | None):
        return value
    if depth > MAX_DEPTH:
        raise DecodeError(f"a value is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {str(name): plain(item, most, depth + 1) for name, item in value.items()}
    if isinstance(value, bytes | list | np.ndarray) and most is not None and len(value) > most:
        return f"{len(value)} {'bytes' if isinstance(value, bytes) else 'items'}"
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist(), most)
    if isinstance(value, list):
        return [plain(item, most, depth + 1) for item in value]
    return value.hex(" ") if isinstance(value, bytes) else str(value)


def json_of(value: Any) -> bytes:
    """Of `plain(value)`, which is slow, and so is asked only for what orjson does not know."""
    try:
        return orjson.dumps(value, default=plain)
    except orjson.JSONEncodeError:
        # An integer beyond 64 bits, a key that is no text, or half of a surrogate pair.
        return json.dumps(plain(value), separators=(",", ":")).encode()
