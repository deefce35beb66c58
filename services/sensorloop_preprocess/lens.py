"""A camera's matrix and distortion, from a channel, or from the YAML files of OpenCV and ROS."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from sensorloop.channel import Calibration
from sensorloop.errors import InvalidError
from sensorloop.yaml_limits import bounded
from sensorloop_runtime.config import read_small

# How many coefficients each model can have, in OpenCV's order. A pinhole has none.
COUNTS = {"brown-conrady": (0, 4, 5), "rational": (8, 12, 14), "fisheye": (4,)}
_OTHER_NAMES = {
    "plumb-bob": "brown-conrady",
    "radtan": "brown-conrady",
    "rational-polynomial": "rational",
    "equidistant": "fisheye",
}
# Keys in lower case and without underscores, as OpenCV's samples, ROS and people write them.
_MATRIX_KEYS = ("cameramatrix", "k", "mtx")
_DISTORTION_KEYS = ("distortioncoefficients", "distcoeffs", "distcoeff", "dist", "d")
# In pixels at 45 degrees from the axis. OpenCV's models have no skew.
MAX_SKEW = 1.0


@dataclass(frozen=True)
class Lens:
    origin: str
    """What to call it in a message."""
    intrinsics: Sequence[float]
    model: str
    distortion: Sequence[float]
    size: tuple[int, int] | None
    """Width and height, if the calibration says."""

    @classmethod
    def of(
        cls, origin: str, given: Calibration, size: tuple[int, int] | None, model: str = ""
    ) -> Self:
        """`model` is for a calibration that names none."""
        own, count = model_named(given.distortion_model), len(given.distortion)
        if not given.intrinsics:
            raise InvalidError(f"{origin} has no camera matrix")
        numbers = *given.intrinsics, *given.distortion
        if not all(map(math.isfinite, numbers)) or min(given.intrinsics[:2]) <= 0:
            raise InvalidError(f"{origin} needs finite numbers, and positive focal lengths")
        if own and model and own != model:
            raise InvalidError(f"{origin} is for the model {own}, not {model}")
        # The other two are one formula, and files give either name to any number of its terms.
        named = own or model
        fitting = [
            name
            for name, counts in COUNTS.items()
            if count in counts and (not named or (name == "fisheye") == (named == "fisheye"))
        ]
        if len(fitting) > 1:
            raise InvalidError(
                f"{origin} has {count} distortion coefficients and names no model; "
                f"add distortion_model: {' or '.join(fitting)}"
            )
        if not fitting:
            takes = named or "any model"
            raise InvalidError(f"{origin} has {count} distortion coefficients, unlike {takes}")
        return cls(origin, given.intrinsics, fitting[0], given.distortion, size)

    def check_size(self, width: int, height: int) -> None:
        _, _, cx, cy = self.intrinsics
        if self.size and self.size != (width, height):
            raise InvalidError(
                f"{self.origin} is for {self.size[0]}x{self.size[1]} pictures, "
                f"and these are {width}x{height}"
            )
        if not self.size and max(abs(cx / width - 0.5), abs(cy / height - 0.5)) > 0.12:
            raise InvalidError(
                f"{self.origin} gives no image size, and its centre ({cx:.0f}, {cy:.0f}) is far "
                f"from that of these {width}x{height} pictures; if it is for them, add image_width "
                "and image_height"
            )


def model_named(name: str) -> str:
    word = name.strip().lower().replace("_", "-")
    if (word := _OTHER_NAMES.get(word, word)) not in ("", *COUNTS):
        raise InvalidError(f"unknown distortion model {name!r:.60}; there are {', '.join(COUNTS)}")
    return word


def load_lens(path: Path, model: str = "") -> Lens:
    fields = _fields(path)

    def numbers(*keys: str) -> list[float]:
        key = next((key for key in keys if key in fields), "")
        try:
            return _numbers(fields.get(key, []))
        except (TypeError, ValueError, KeyError):
            raise InvalidError(f"{path}: {key} has to hold numbers") from None

    matrix, distortion = numbers(*_MATRIX_KEYS), numbers(*_DISTORTION_KEYS)
    if len(matrix) != 9 or [matrix[n] for n in (3, 6, 7, 8)] != [0, 0, 0, 1]:
        raise InvalidError(f"{path} needs a camera_matrix of fx, 0, cx, 0, fy, cy, 0, 0, 1")
    if abs(matrix[1]) > MAX_SKEW:
        raise InvalidError(f"{path} has a skew of {matrix[1]:g}; at most {MAX_SKEW:g} is ignored")
    if not fields.keys() & _DISTORTION_KEYS:
        raise InvalidError(f"{path} has no distortion_coefficients")
    size = numbers("imagewidth", "width") + numbers("imageheight", "height")
    size = size or numbers("imagesize", "resolution")
    if len(size) not in (0, 2) or not all(side.is_integer() for side in size):
        raise InvalidError(f"{path} needs image_width and image_height as whole numbers")
    named = fields.get("distortionmodel", "fisheye" if any(numbers("fisheyemodel")) else "")
    if not isinstance(named, str):
        raise InvalidError(f"{path}: distortion_model has to be a name")
    intrinsics = [matrix[n] for n in (0, 4, 2, 5)]
    calibration = Calibration((), (), intrinsics, named, distortion)
    return Lens.of(str(path), calibration, (int(size[0]), int(size[1])) if size else None, model)


def _fields(path: Path) -> dict[str, Any]:
    text = read_small(path)
    try:
        # OpenCV's first line is not YAML. BaseLoader passes over its tags, and gives all as text.
        plain = re.sub(r"%YAML[: ]1\.\d", "", text.decode(json.detect_encoding(text)), count=1)
        documents = yaml.load_all(bounded(plain), yaml.BaseLoader)
        content = next(documents, None)
    except (yaml.YAMLError, UnicodeError) as error:
        raise InvalidError(f"{path} is not YAML: {' '.join(str(error).split()):.200}") from None
    if not isinstance(content, dict):
        raise InvalidError(f"{path} is no calibration file of OpenCV or ROS in YAML")
    return {key.lower().replace("_", ""): value for key, value in content.items()}


def _numbers(value: Any) -> list[float]:
    """Of one number, a list, a list of rows, or a matrix that has them under `data`."""
    if isinstance(value, Mapping):
        value = {key.lower(): member for key, member in value.items()}["data"]
    rows = value if isinstance(value, list) else [value]
    if len(rows) > max(COUNTS["rational"]):
        raise ValueError
    return [float(n) for row in rows for n in (row if isinstance(row, list) else [row])]
