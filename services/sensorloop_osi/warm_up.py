"""Loading the kernels, or compiling them after an installation, before a simulator has to wait."""

import threading
from functools import cache

from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop_osi.session import Session

_once = threading.Lock()


def warm_up() -> None:
    with _once:
        _sense_a_frame()


@cache
def _sense_a_frame() -> None:
    line = {"boundary_line": [{"position": {"x": x}} for x in (1, 2)]}
    truth = GroundTruth(host_vehicle_id={}, moving_object=[{}], lane_boundary=[line])
    Session({"sensors": [{"name": "any"}]}).sense(truth.SerializeToString())
