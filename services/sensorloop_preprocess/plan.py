"""A chain that has been checked, with its defaults filled in and its calibration read."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

from sensorloop.channel import Channel
from sensorloop.encodings import MAX_IMAGE_SIDE
from sensorloop.errors import InvalidError
from sensorloop.job import chain_fields, parse
from sensorloop.v1.preprocess_pb2 import PreprocessChain
from sensorloop_preprocess.lens import Lens, load_lens, model_named
from sensorloop_runtime.config import read_yaml

Chain: TypeAlias = PreprocessChain | Mapping[str, Any] | Path | str
"""A message, a mapping of its fields, or a YAML file of them."""
Finder = Callable[[str], Path]
"""Gives the file that a chain's `undistort.calibration` names."""

# The least, the default and the most.
RANGES: dict[str, dict[str, tuple[float, float, float]]] = {
    "demosaic": {"gamma": (0.1, 1, 10)},
    "hdr": {"exposures": (2, 3, 8), "levels": (0, 8, 12), "align": (False, True, True)},
    "bilateral": {"radius": (1, 3, 8), "sigma_space": (0.5, 1.5, 10), "sigma_range": (1, 20, 255)},
    "non_local_means": {
        "strength": (1, 6, 50),
        "patch_radius": (1, 3, 5),
        "search_radius": (1, 10, 20),
    },
    "temporal": {"alpha": (0.1, 0.4, 1), "motion_threshold": (1, 12, 255)},
    "white_balance": {"brightest": (0.001, 0.05, 1), "adaptation": (0, 0.05, 1)},
    "pyramid": {"levels": (1, 3, 12)},
    "resize": {
        "width": (1, 0, MAX_IMAGE_SIDE),
        "height": (1, 0, MAX_IMAGE_SIDE),
        "fill": (0, 114, 255),
    },
}
MAX_MATRIX_ENTRY = 8
VIEWS = ("same", "valid", "all")
LABEL_WORDS = {"label", "labels", "mask", "masks", "seg", "segmentation", "semantic"}


class Plan(NamedTuple):
    chain: PreprocessChain
    lens: Lens | None
    """In place of the channel's."""

    @classmethod
    def of(cls, given: "Chain | Plan", find: Finder = Path) -> Self:
        if isinstance(given, cls):
            return given
        chain = PreprocessChain()
        if isinstance(given, PreprocessChain):
            chain.CopyFrom(given)
        elif isinstance(given, Path | str):
            find, chain = Path(given).parent.joinpath, read_chain(Path(given))
        else:
            parse(chain_fields(given), chain, "the chain")
        _complete(chain)
        name = chain.undistort.calibration
        return cls(chain, load_lens(find(name), chain.undistort.model) if name else None)

    def has(self, stage: Any) -> bool:
        return self.chain.HasField(stage)

    @property
    def exposures(self) -> int:
        """How many frames go into one result."""
        return self.chain.hdr.exposures or 1

    @property
    def is_empty(self) -> bool:
        """Whether it asks for no stage and no output."""
        return {field.name for field, _ in self.chain.ListFields()} <= {"picture", "labels"}

    def takes_for_labels(self, camera: Channel, deep: bool) -> bool:
        """Grey of more than 8 bits is mostly depth or ids, which must not be mixed either."""
        if self.has("labels"):
            return self.chain.labels
        return deep or bool(camera.palette) or names_labels(camera.name)


def names_labels(name: str) -> bool:
    return not LABEL_WORDS.isdisjoint(re.split(r"[\W_]+", name.lower()))


def read_chain(path: Path) -> PreprocessChain:
    if not (fields := read_yaml(path, keep_empty=True)):
        raise InvalidError(f"{path} names no stage")
    return parse(
        chain_fields(fields.get("chain", fields) if len(fields) == 1 else fields),
        PreprocessChain(),
        str(path),
    )


def _complete(chain: PreprocessChain) -> None:
    for field, stage in chain.ListFields():
        given = {member.name for member, _ in stage.ListFields()} if field.name in RANGES else ()
        for name, (least, default, most) in RANGES.get(field.name, {}).items():
            if name not in given:
                setattr(stage, name, default)
            if not least <= (value := getattr(stage, name)) <= most:
                raise InvalidError(f"{field.name}.{name} is from {least} to {most}, not {value:g}")
    if not chain.HasField("picture"):
        chain.picture = not (chain.nv12 or chain.HasField("tensor"))
    if not (chain.picture or chain.nv12 or chain.HasField("tensor") or chain.HasField("pyramid")):
        raise InvalidError("the chain has no output; set picture, pyramid, nv12 or tensor")
    if chain.HasField("undistort"):
        lens = chain.undistort
        lens.view, lens.model = _choice("undistort.view", lens.view, VIEWS), model_named(lens.model)
    matrix = chain.white_balance.color_matrix
    if len(matrix) not in (0, 9) or not all(abs(n) <= MAX_MATRIX_ENTRY for n in matrix):
        raise InvalidError(
            f"white_balance.color_matrix has 9 numbers, each within ±{MAX_MATRIX_ENTRY}"
        )
    if chain.HasField("tensor"):
        _complete_tensor(chain.tensor)


def _complete_tensor(tensor: PreprocessChain.Tensor) -> None:
    tensor.order = _choice("tensor.order", tensor.order, ("rgb", "bgr"))
    for name, values, default in ("mean", tensor.mean, 0), ("std", tensor.std, 1):
        if len(values) not in (0, 1, 3) or not all(map(math.isfinite, values)):
            raise InvalidError(f"tensor.{name} has one number, or three")
        values[:] = (list(values or [default]) * 3)[:3]
    if not min(tensor.std) >= 1e-6:
        raise InvalidError(f"tensor.std has to be positive, not {min(tensor.std):g}")
    if max(map(abs, tensor.mean)) > 1:
        raise InvalidError("tensor.mean and tensor.std are for levels from 0 to 1; divide by 255")


def _choice(what: str, value: str, choices: tuple[str, ...]) -> str:
    if (word := value.lower() or choices[0]) not in choices:
        raise InvalidError(f"unknown {what}: {value!r:.60}; choose from {', '.join(choices)}")
    return word
