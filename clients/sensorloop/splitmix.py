"""SplitMix64 (Steele, Lea and Flood, 2014): random bits that follow from a key alone."""

from typing import Any

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""What the state advances by."""


def mixed(bits: Any) -> Any:
    """The output function, for an array of uint64 or, within a kernel, for one."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
