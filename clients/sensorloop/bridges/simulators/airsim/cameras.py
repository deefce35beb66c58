"""One of AirSim's cameras: all its pictures in one call, as bitstreams where it has those."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sensorloop.bridges.simulators.airsim.rig import Camera, Rig
from sensorloop.bridges.simulators.airsim.rpc import Refusal, Rpc, struct
from sensorloop.bridges.simulators.feed import Reading
from sensorloop.channel import Calibration, Channel
from sensorloop.errors import InvalidError

SUFFIXES = {"scene": "image", "labels": "labels", "depth": "depth"}
IMAGE_TYPES = {"scene": 0, "depth": 1, "labels": 5}
H264, HEVC, PNG16, EXR = 1, 2, 3, 4
YUV420, GBRP = 0, 2
_ENCODINGS = {H264: "h264", HEVC: "hevc", PNG16: "png", EXR: "exr"}


class Dialect(NamedTuple):
    name: str
    arrays: bool
    takes_external: bool


DIALECTS = (
    Dialect("AirSim", False, True),
    Dialect("Colosseum", True, True),
    Dialect("Cosys-AirSim", False, False),
)


class CameraCalls:
    """For one connection, since the simulator may be another one after a reconnect."""

    def __init__(self, rpc: Rpc, rig: Rig, camera: Camera, note: Callable[[str], None]) -> None:
        self._rpc, self._rig, self._camera, self._note = rpc, rig, camera, note
        self._source = camera.name if camera.camera is None else camera.camera
        self._pictures = list(dict.fromkeys(camera.pictures))
        self._channels: dict[tuple[Any, ...], Channel] = {}
        self._missed: Counter[str] = Counter()
        self._dialect = self._find_dialect()
        self._fov_deg = self._field_of_view()
        self._encoded = rig.encoded and self._can_encode()
        how = "as bitstreams" if self._encoded else "as plain pictures"
        note(f"{camera.name}: from {self._dialect.name}, {how}")

    def take(self) -> dict[str, Reading]:
        """By picture. One that the simulator has failed to render is counted as missed."""
        answers = self._encoded_answers() if self._encoded else self._plain_answers(self._dialect)
        readings: dict[str, Reading] = {}
        for picture, answer in zip(self._pictures, answers, strict=True):
            if self._encoded and answer["message"]:
                self._note(
                    f"{self._camera.name}: {answer['message']}; going on with plain pictures"
                )
                self._encoded = False
                return self.take()
            if reading := (self._bitstream if self._encoded else self._plain)(picture, answer):
                readings[picture] = reading._replace(missed=self._missed.pop(picture, 0))
            else:
                self._missed[picture] += 1
        return readings

    def _find_dialect(self) -> Dialect:
        """Nothing names it, but each refuses the others' requests."""
        refusals = []
        for dialect in DIALECTS:
            try:
                self._plain_answers(dialect)
            except Refusal as refusal:
                refusals.append(f"as {dialect.name}, {refusal}")
                continue
            if self._camera.external and not dialect.takes_external:
                raise InvalidError(f"{self._camera.name}: {dialect.name} has no external cameras")
            return dialect
        raise InvalidError(f"no pictures from the camera {self._source!r}: {'; '.join(refusals)}")

    def _field_of_view(self) -> float:
        with suppress(Refusal):
            answer = self._rpc.call("simGetCameraInfo", self._source, *self._whose(self._dialect))
            return float(struct("camera", answer)["fov"])
        return 0.0

    def _can_encode(self) -> bool:
        """Other builds have no such method, and this one may have no NVENC, or no exact labels."""
        with suppress(Refusal):
            answers = dict(zip(self._pictures, self._encoded_answers(), strict=True))
            exact = self._camera.exact_labels and "labels" in answers
            spoilt = exact and answers["labels"].get("pix_fmt") != GBRP
            return not (spoilt or any(answer["message"] for answer in answers.values()))
        return False

    def _whose(self, dialect: Dialect) -> list[Any]:
        return [self._rig.vehicle, *[self._camera.external] * dialect.takes_external]

    def _request(self, picture: str, dialect: Dialect, **more: Any) -> Any:
        fields = {"camera_name": self._source, "image_type": IMAGE_TYPES[picture], **more}
        return list(fields.values()) if dialect.arrays else fields

    def _plain_answers(self, dialect: Dialect) -> list[dict[str, Any]]:
        more = {} if dialect.takes_external else {"annotation_name": ""}
        requests = [
            self._request(p, dialect, pixels_as_float=p == "depth", compress=False, **more)
            for p in self._pictures
        ]
        answers = self._rpc.call("simGetImages", requests, *self._whose(dialect))
        return [struct("image", answer) for answer in answers]

    def _encoded_answers(self) -> list[dict[str, Any]]:
        requests = []
        for picture in self._pictures:
            exact = picture == "labels" and self._camera.exact_labels
            request = self._request(
                picture,
                self._dialect,
                encode_mode={"scene": H264, "labels": HEVC, "depth": EXR}[picture],
                lossless=int(exact),
                cq_or_qp=0 if exact else self._camera.quality,
                # Another client's requests go through the same encoder, so no frame may need one.
                gop_size=1,
                pix_fmt=GBRP if exact else YUV420,
            )
            requests.append(request)
        answers = self._rpc.call("simGetImagesEncoded", requests, *self._whose(self._dialect))
        return [struct("encoded", answer) for answer in answers]

    def _plain(self, picture: str, answer: dict[str, Any]) -> Reading | None:
        pixels, payload = answer["width"] * answer["height"], answer["image_data_uint8"]
        if picture == "depth":
            payload = np.asarray(answer["image_data_float"], "<f4").ravel().view(np.uint8)
            encodings = {4 * pixels: "mono32f"}
        else:
            colours = "rgb8" if "annotation_name" in answer else "bgr8"
            encodings = {3 * pixels: colours, 4 * pixels: "bgra8"}
        if not pixels or len(payload) not in encodings:
            return None
        channel = self._channel(picture, answer, encodings[len(payload)])
        return Reading(channel, answer["time_stamp"], payload)

    def _bitstream(self, picture: str, answer: dict[str, Any]) -> Reading | None:
        if not (answer["bitstream"] and answer["width"]):
            return None
        video = answer["encode_mode"] in (H264, HEVC)
        matrix = "identity" if video and answer["pix_fmt"] == GBRP else ""
        channel = self._channel(picture, answer, _ENCODINGS[answer["encode_mode"]], matrix)
        return Reading(channel, answer["time_stamp"], answer["bitstream"], keyframe=video)

    def _channel(self, picture: str, answer: Any, encoding: str, matrix: str = "") -> Channel:
        camera, width, height = self._camera, answer["width"], answer["height"]
        if (key := (picture, width, height, encoding, matrix)) not in self._channels:
            if camera.size not in (None, (width, height)):
                raise InvalidError(
                    f"{camera.name}: AirSim renders {picture} at {width}x{height}, not at the "
                    f"`size` asked for. Set Width and Height for ImageType {IMAGE_TYPES[picture]} "
                    "in the camera's CaptureSettings, in its settings.json"
                )
            self._channels[key] = Channel(
                f"{camera.name}/{SUFFIXES[picture]}",
                encoding,
                width=width,
                height=height,
                rate_hz=camera.rate_hz,
                color_matrix=matrix,
                color_range="full" if matrix else "",
                calibration=self._lens(width, height) if picture == "scene" else None,
            )
        return self._channels[key]

    def _lens(self, width: int, height: int) -> Calibration | None:
        """AirSim tells the scene's field of view only; each other picture can have its own."""
        if not 0 < self._fov_deg < 180:
            return None
        focal = width / 2 / math.tan(math.radians(self._fov_deg) / 2)
        return Calibration(intrinsics=(focal, focal, (width - 1) / 2, (height - 1) / 2))
