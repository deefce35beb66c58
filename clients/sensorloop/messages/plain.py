"""Named values as JSON can hold them."""

import math
from typing import Any

import numpy as np


def plain(value: Any, most: int | None = None) -> Any:
    """NaN and infinity become None, and bytes hex. A list of over `most` items becomes its size."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, dict):
        return {str(name): plain(item, most) for name, item in value.items()}
    if isinstance(value, bytes | list | np.ndarray) and most is not None and len(value) > most:
        return f"{len(value)} {'bytes' if isinstance(value, bytes) else 'items'}"
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist(), most)
    if isinstance(value, list):
        return [plain(item, most) for item in value]
    return value.hex(" ") if isinstance(value, bytes) else str(value)
