"""Which of AirSim's sensors to publish, as a YAML file has it."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from sensorloop.channel import checked_name
from sensorloop.encodings import MAX_IMAGE_SIDE
from sensorloop.schema import lower, validated

MAX_SENSORS = 32


def _split(words: Any) -> Any:
    return words.replace(",", " ").split() if isinstance(words, str) else words


def _sides(size: Any) -> Any:
    return _split(size.lower().replace("x", " ")) if isinstance(size, str) else size


Name = Annotated[str, AfterValidator(checked_name)]
Rate = Annotated[float, Field(ge=0.01, le=1000)]
Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)]
Picture = Annotated[Literal["scene", "labels", "depth"], BeforeValidator(lower)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, fields: Any) -> Any:
        """A section with nothing under it, such as `imu:`, takes its defaults."""
        if isinstance(fields, Mapping) and (unknown := [*fields.keys() - cls.model_fields.keys()]):
            raise ValueError(f"no setting {unknown[0]!r}; there are {', '.join(cls.model_fields)}")
        return {} if fields is None else fields


class Camera(_Section):
    name: Name
    """Its channels start so."""
    camera: str | None = None
    """In AirSim, if that is not `name`."""
    pictures: Annotated[tuple[Picture, ...], BeforeValidator(_split), Field(min_length=1)] = (
        "scene",
    )
    size: Annotated[tuple[Side, Side] | None, BeforeValidator(_sides)] = None
    rate_hz: Rate = 20
    quality: int = Field(default=23, ge=0, le=51)
    """The quantiser of encoded pictures: lower is better."""
    exact_labels: bool = True
    external: bool = False


class Sensor(_Section):
    sensor: str = ""
    """Its name in AirSim. Empty: the first of its kind."""
    rate_hz: Rate = 10


class Imu(Sensor):
    rate_hz: Rate = 100


class Lidar(Sensor):
    name: Name = "lidar"


class Target(_Section):
    mesh: str = Field(min_length=1)
    id: int = Field(ge=0, lt=1 << 24)
    regex: bool = False


class Rig(_Section):
    vehicle: str = ""
    cameras: tuple[Camera, ...] = Field(default=(), max_length=MAX_SENSORS)
    imu: Imu | None = None
    gps: Sensor | None = None
    lidars: tuple[Lidar, ...] = Field(default=(), max_length=MAX_SENSORS)
    target: Target | None = None
    palette: Path | None = None
    encoded: bool = True
    """False never asks for bitstreams."""

    @pydantic.field_validator("imu", "gps", mode="before")
    @classmethod
    def _switched(cls, section: Any) -> Any:
        return None if section is False else {} if section in (None, True) else section

    @pydantic.field_validator("cameras", "lidars", mode="before")
    @classmethod
    def _empty(cls, sensors: Any) -> Any:
        return sensors or ()

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [sensor.name for sensor in self.cameras] + [lidar.name for lidar in self.lidars]
        names += ["imu"] * bool(self.imu) + ["gnss"] * bool(self.gps)
        if not names:
            raise ValueError("it names no sensor; give cameras, imu, gps or lidars")
        if twice := [name for name, times in Counter(names).items() if times > 1]:
            raise ValueError(f"two sensors are called {twice[0]!r}")
        labelled = [camera for camera in self.cameras if "labels" in camera.pictures]
        if self.target and not (labelled and all(camera.exact_labels for camera in labelled)):
            raise ValueError("a target needs a camera with labels, and those have to be exact")
        if self.target and not self.palette:
            raise ValueError("a target needs `palette`, the simulator's seg_rgbs.txt")
        return self


USUAL_RIG = Rig(cameras=(Camera(name="front", camera="0"),), imu=Imu(), gps=Sensor())


def rig_of(fields: Mapping[str, Any], path: Path) -> Rig:
    """From the content of the file at `path`, beside which the palette is looked for."""
    rig = validated(Rig, fields, path)
    # Path's own method raises for a user who does not exist.
    palette = rig.palette and path.parent / os.path.expanduser(rig.palette)  # noqa: PTH111
    return rig.model_copy(update={"palette": palette})
