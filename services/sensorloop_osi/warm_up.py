"""Loading the kernels, or compiling them after an installation, before a simulator has to wait."""

from osi3.osi_groundtruth_pb2 import GroundTruth

from sensorloop_osi.session import Session


def warm_up() -> None:
    line = {"boundary_line": [{"position": {"x": x}} for x in (1, 2)]}
    truth = GroundTruth(host_vehicle_id={}, moving_object=[{}], lane_boundary=[line])
    Session({"sensors": [{"name": "any", "false_positives": 100}]}).sense(truth.SerializeToString())
