"""AirSim as an adapter for the bridge core."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sensorloop import layouts
from sensorloop.address import host_and_port
from sensorloop.bridges.simulators.airsim import sensors
from sensorloop.bridges.simulators.airsim.cameras import CameraCalls
from sensorloop.bridges.simulators.airsim.rig import Camera, Lidar, Rig, Sensor
from sensorloop.bridges.simulators.airsim.rpc import Refusal, Rpc
from sensorloop.bridges.simulators.airsim.target import Boxes, Marker
from sensorloop.bridges.simulators.feed import Reading
from sensorloop.bridges.simulators.running import Readings, Stream
from sensorloop.channel import Channel
from sensorloop.errors import Error, InvalidError

# A sensor that had nothing new is asked again after this share of its period, then twice that.
FIRST_RETRY, LAST_RETRY = 1 / 8, 1 / 2
LIDAR_TYPE = 6

Take = Callable[[], Sequence[Reading]]
Prepare = Callable[[Rpc, dict[str, Any]], Take]
"""From a new connection, and the simulator's settings.json."""


class AirSim:
    """A picture takes many IMU periods, so each sensor has a connection of its own."""

    def __init__(self, address: str, rig: Rig, note: Callable[[str], None]) -> None:
        host_and_port(address, "AirSim's address")
        self._address, self._rig, self._note = address, rig, note
        self._marker = Marker(rig.target, rig.palette) if rig.target and rig.palette else None
        polled: list[tuple[float, bool, Prepare]] = [
            *((camera.rate_hz, False, partial(self._camera, camera)) for camera in rig.cameras),
            *((lidar.rate_hz, True, partial(self._lidar, lidar)) for lidar in rig.lidars),
        ]
        for sensor, name, dtype, method, convert in (
            (rig.imu, "imu", layouts.IMU, "getImuData", sensors.imu),
            (rig.gps, "gnss", layouts.GNSS, "getGpsData", sensors.gnss),
        ):
            if sensor:
                channel = Channel(name, "struct", name, rate_hz=sensor.rate_hz, dtype=dtype)
                read = partial(self._simple, sensor, method, partial(convert, channel))
                polled.append((sensor.rate_hz, True, read))
        self.streams: list[Stream] = [partial(self._poll, *each) for each in polled]

    def _poll(
        self, rate_hz: float, ticks: bool, prepare: Prepare, stop: threading.Event
    ) -> Readings:
        try:
            with Rpc(self._address, stop) as rpc:
                settings = _settings(rpc)
                period = 1 / rate_hz / (settings.get("ClockSpeed") or 1)
                yield from _paced(prepare(rpc, settings), period, ticks, stop)
        except Error:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidError(f"this AirSim's answers have an unknown form: {error!r}") from None

    def _simple(
        self, sensor: Sensor, method: str, convert: Callable[[Any], Reading], rpc: Rpc, _: object
    ) -> Take:
        return lambda: [convert(rpc.call(method, sensor.sensor, self._rig.vehicle))]

    def _lidar(self, lidar: Lidar, rpc: Rpc, settings: dict[str, Any]) -> Take:
        channel = Channel(lidar.name, "struct", "lidar", rate_hz=lidar.rate_hz, dtype=sensors.POINT)
        local = _data_frame(settings, self._rig.vehicle, lidar.sensor) == "SensorLocalFrame"
        call = partial(rpc.call, "getLidarData", lidar.sensor, self._rig.vehicle)
        return lambda: [sensors.lidar(channel, call(), local)]

    def _camera(self, camera: Camera, rpc: Rpc, _: object) -> Take:
        boxes = None
        if self._marker and "labels" in camera.pictures:
            self._marker.mark(rpc)
            boxes = Boxes(self._marker, camera.name, camera.rate_hz)
        calls = CameraCalls(rpc, self._rig, camera, self._note)

        def take() -> list[Reading]:
            taken = calls.take()
            return [
                *taken.values(),
                *([boxes.of(taken["labels"])] if boxes and "labels" in taken else []),
            ]

        return take


def _paced(take: Take, period: float, ticks: bool, stop: threading.Event) -> Readings:
    """Once a period, and never in a burst.

    A sensor that `ticks` measures by itself. It is asked in the first half of its period: near the
    end, the least delay would skip a measurement.
    """
    due, earliest, retry, last = time.monotonic(), 0.0, FIRST_RETRY, None
    while not stop.wait(max(due, earliest) - time.monotonic()):
        asked, readings = time.monotonic(), take()
        # A sensor that has not measured yet has the time 0.
        yield from (reading for reading in readings if reading.time_ns)
        if readings and (readings[0].time_ns == last or (ticks and last is None)):
            due, retry = asked + retry * period, min(2 * retry, LAST_RETRY)
        else:
            due += period * (1 + max(asked - due, 0) // period)
            earliest, retry = asked + period / 2, FIRST_RETRY
        last = readings[0].time_ns if readings else last


def _settings(rpc: Rpc) -> dict[str, Any]:
    """Builds before 1.5 do not tell them."""
    with suppress(Refusal, json.JSONDecodeError):
        return dict(json.loads(rpc.call("getSettingsString").lstrip("\ufeff")))
    return {}


def _data_frame(settings: dict[str, Any], vehicle: str, name: str) -> str:
    vehicles = settings.get("Vehicles") or {"": {}}
    own = vehicles.get(vehicle or min(vehicles), {}).get("Sensors")
    for key, sensor in sorted((own or settings.get("DefaultSensors") or {}).items()):
        if key == name or (not name and sensor.get("SensorType") == LIDAR_TYPE):
            return str(sensor.get("DataFrame", ""))
    return ""
