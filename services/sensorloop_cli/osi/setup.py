"""The trace and the rig that a command is given."""

from pathlib import Path
from typing import NamedTuple

from sensorloop.formats.osi_messages import TRUTHS
from sensorloop.formats.osi_trace import Trace, open_trace
from sensorloop.v1 import osi_pb2 as pb
from sensorloop_osi.plugin import models_in
from sensorloop_osi.rig import DEFAULT_RIG, as_rig, read_rig
from sensorloop_osi.session import Session


class Setup(NamedTuple):
    path: Path
    channel: str
    rig_file: Path | None
    seed: int | None
    host_id: int | None

    def truth(self) -> Trace:
        return open_trace(self.path, TRUTHS, self.channel)

    def rig(self) -> pb.Rig:
        """With no file, it has no sensors."""
        rig = read_rig(self.rig_file) if self.rig_file else pb.Rig()
        for name in "seed", "host_id":
            if getattr(self, name) is not None:
                setattr(rig, name, getattr(self, name))
        return rig

    def session(self, views: bool = False, latency: bool = True) -> Session:
        rig = self.rig()
        if not self.rig_file:
            rig.MergeFrom(as_rig(DEFAULT_RIG))
        for sensor in () if latency else rig.sensors:
            sensor.latency_ms = 0
        folder = self.rig_file.parent if self.rig_file else Path()
        return Session(rig, views, models_in(folder, confined=False))
