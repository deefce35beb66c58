"""A file for each picture."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.channel import Channel
from sensorloop.encodings import BAYER, PICTURES
from sensorloop.errors import DecodeError
from sensorloop.formats.exporters.outflow import Outflow, file_names
from sensorloop.formats.parallel import in_parallel
from sensorloop.media.color import mosaic_to_bgr
from sensorloop.media.encode import to_exr, to_png
from sensorloop.messages.native import holds_pictures
from sensorloop.sample import Sample


def is_camera(channel: Channel) -> bool:
    return channel.encoding in PICTURES or holds_pictures(channel)


def colours_of(sample: Sample) -> NDArray[Any]:
    """As BGR or grey, at its own depth."""
    native = sample.native()
    pixels = native.array()
    return mosaic_to_bgr(native.info, pixels) if native.info.plain_format in BAYER else pixels


def as_bgr8(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Depth and the like are stretched over the grey scale, frame by frame."""
    if pixels.dtype != np.uint8:
        finite = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        pixels = (255 * (finite - finite.min()) / (np.ptp(finite) or 1)).astype(np.uint8)
    pixels = np.atleast_3d(pixels)
    return pixels[..., :3] if pixels.shape[2] >= 3 else np.repeat(pixels[..., :1], 3, 2)


def write(outflow: Outflow, path: Path) -> None:
    """Numbered by their place in the channel. Floats go to EXR, as PNG cannot hold them."""
    names = outflow.keep(is_camera, "pictures")
    stem = f"{path.stem}-" * (path.suffix.lower() == ".png")

    def pictures() -> Iterator[tuple[str, NDArray[Any]]]:
        for name, label in zip(names, file_names(names), strict=True):
            digits = max(6, len(str(outflow.totals[name].count)))
            prefix = f"{stem}{label}-" if len(names) > 1 else stem
            for number, (_, sample) in enumerate(outflow.samples(name)):
                try:
                    yield f"{prefix}{number:0{digits}}", sample.array()
                except DecodeError:
                    outflow.skip(name)

    def save(item: tuple[str, NDArray[Any]]) -> None:
        suffix, encode = ("exr", to_exr) if item[1].dtype.kind == "f" else ("png", to_png)
        path.with_name(f"{item[0]}.{suffix}").write_bytes(encode(item[1]))

    if not sum(1 for _ in in_parallel(save, pictures())):
        raise DecodeError(f"{', '.join(names)} has no picture that can be decoded")
