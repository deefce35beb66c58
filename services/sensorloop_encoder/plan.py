"""Encoder settings, checked and with their defaults."""

from collections.abc import Sequence
from dataclasses import dataclass

from sensorloop.channel import Channel
from sensorloop.encodings import PIXEL_FORMATS, VIDEO
from sensorloop.errors import InvalidError
from sensorloop.formats.palette_file import parse_color
from sensorloop.media.palette import MAX_SNAP_COLORS, Palette
from sensorloop.v1.encoder_pb2 import EncodeSettings

# Each profile's codecs, the default first.
CODECS = {
    "scene": ("h264", "hevc", "jpeg"),
    "labels": ("zstd", "hevc", "png"),
    "depth": ("zstd", "png", "exr"),
    "infrared": ("zstd", "png", "exr"),
}
BACKENDS = ("auto", "nvenc", "software")
PRESETS = ("P1", "P2", "P3", "P4", "P5", "P6", "P7")
# The least, the default and the most.
RANGES = {
    "qp": (1, 23, 51),
    "bit_rate": (10_000, 0, 2_000_000_000),
    "gop": (1, 30, 1000),
    "quality": (1, 85, 100),
}

_COLOUR = ("bgr8", "rgb8", "bgra8")


@dataclass(frozen=True)
class Plan:
    """encoder.proto explains the fields."""

    profile: str
    codec: str
    """Empty where it depends on the back end: lossless HEVC or zstd."""
    exact: bool
    backend: str
    preset: str
    palette: bytes
    qp: int
    bit_rate: int
    gop: int
    quality: int

    @classmethod
    def of(cls, settings: EncodeSettings, default_backend: str = "auto") -> "Plan":
        profile = _choice("profile", settings.profile.lower() or "scene", list(CODECS))
        if profile != "labels" and (settings.lossy or settings.palette):
            raise InvalidError(f"lossy and palette are for labels, not for the profile {profile}")
        exact = profile != "scene" and not settings.lossy
        codecs = VIDEO if settings.lossy else CODECS[profile]
        named = (
            settings.codec.lower().replace(".", "").replace("h265", "hevc").replace("jpg", "jpeg")
        )
        codec = _choice(f"codec for {profile}", named or codecs[0], codecs)
        backend = _choice("backend", settings.backend.lower() or default_backend, BACKENDS)
        if profile == "labels" and exact and not named:
            codec = "hevc" if settings.backend.lower() == "nvenc" else ""
        video = codec in VIDEO or not codec
        if settings.backend.lower() == "nvenc" and not video:
            raise InvalidError(f"NVENC makes h264 and hevc, not {codec}")

        lossy_video = video and not exact
        applies = {"qp": lossy_video, "bit_rate": lossy_video, "gop": video, "preset": video}
        applies["quality"] = codec == "jpeg"
        given = {field.name: value for field, value in settings.ListFields()}
        for name in given.keys() & applies.keys():
            if not applies[name]:
                what = f"{'exact ' if exact else ''}{codec or 'labels'}"
                raise InvalidError(f"{what} takes no {name}")
        if "qp" in given and "bit_rate" in given:
            raise InvalidError("qp and bit_rate exclude each other")
        for name, (least, _, most) in RANGES.items():
            if not least <= given.get(name, least) <= most:
                raise InvalidError(f"{name} is from {least} to {most}, not {given[name]}")
        return cls(
            profile,
            codec,
            exact,
            backend,
            settings.preset and _choice("preset", settings.preset.upper(), PRESETS),
            bytes(Palette([*map(parse_color, settings.palette)])) if settings.palette else b"",
            **{name: given.get(name, default) for name, (_, default, _) in RANGES.items()},
        )

    def takes(self, codec: str, camera: Channel) -> bool:
        """Whether `codec` keeps all of such a picture that this plan promises to keep."""
        if codec == "zstd":
            return True
        if codec in ("png", "exr"):
            return camera.encoding in (
                ("mono32f",) if codec == "exr" else (*_COLOUR, "mono8", "mono16")
            )
        if self.profile == "labels":
            return camera.encoding in _COLOUR or (self.exact and camera.encoding == "mono8")
        return camera.encoding in (*_COLOUR, "mono8", "nv12")

    def check(self, camera: Channel) -> None:
        if camera.encoding not in PIXEL_FORMATS:
            raise InvalidError(f"{camera.name} is {camera.encoding}, not a plain picture")
        if self.codec and not self.takes(self.codec, camera):
            cure = "the codec zstd" if self.exact else "the profile depth, or labels without lossy"
            raise InvalidError(
                f"{camera.name} is {camera.encoding}, which {self.codec} cannot keep; use {cure}"
            )
        if self.profile == "labels" and not self.exact:
            colors = (
                len(Palette.from_bytes(self.palette or camera.palette))
                if self.palette or camera.palette
                else 0
            )
            if not 0 < colors <= MAX_SNAP_COLORS:
                raise InvalidError(
                    f"{camera.name}: lossy labels need a palette of 1 to {MAX_SNAP_COLORS} colours"
                )


def _choice(what: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InvalidError(f"unknown {what}: {value!r:.60}; choose from {', '.join(choices)}")
    return value
