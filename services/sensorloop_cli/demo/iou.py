"""How far two label images agree, where no palette says which colours they can have."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.errors import InvalidError


def mean_iou(a: NDArray[Any], b: NDArray[Any]) -> float:
    """Intersection over union, averaged over the colours in either of two (H, W[, C]) pictures."""
    if a.shape != b.shape:
        raise InvalidError(f"label images of shapes {a.shape} and {b.shape} cannot be compared")
    if np.array_equal(a, b):
        return 1.0
    pixels = np.stack([a, b]).reshape(2 * a.shape[0] * a.shape[1], -1)
    colours = np.ascontiguousarray(pixels).view(f"V{pixels.shape[1] * pixels.itemsize}")
    distinct, classes = np.unique(colours, return_inverse=True)
    first, second = classes.reshape(2, -1)
    both = np.bincount(first[first == second], minlength=len(distinct))
    return float(np.mean(both / (np.bincount(classes.ravel()) - both)))
