"""Compiles the CPU's kernels into Numba's cache, so that no first frame has to wait for that.

Run it after an installation, or when an image is built: python -m sensorloop_preprocess.warm_up
"""

from sensorloop_preprocess.kernels.cpu import Cpu
from sensorloop_preprocess.self_test import TRIALS, Trial, results

# Numba compiles a formula for each type of picture, and for each number of exposures.
VARIANTS: list[Trial] = [
    *TRIALS,
    *(("mono8", chain) for encoding, chain in TRIALS if encoding == "bgr8"),
    *((encoding, TRIALS[0][1]) for encoding in ("mono16", "mono32f")),
    ("bayer_rggb8", {"demosaic": {"black_level": 16}}),
    # A pyramid's last levels are narrower than the lanes.
    *(("bgr8", {"hdr": {"exposures": count, "levels": n}}) for count in (2, 3) for n in range(4)),
]


def warm_up() -> None:
    for trial in VARIANTS:
        list(results(Cpu(), trial))


if __name__ == "__main__":
    warm_up()
