"""Small worlds for the tests, and what sensors make of them."""

import struct

import cv2
import numpy as np
from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_sensordata_pb2 import SensorData

from sensorloop.formats.osi_messages import timestamp
from sensorloop_osi.session import Session

ALL_ROUND = {"name": "s", "range": 1e4, "fov_deg": [360, 180]}
CAR, LORRY = (4.5, 1.8, 1.5), (12, 2.5, 3.8)
STEP_NS = 50_000_000


def xyz(values):
    return dict(zip("xyz", values, strict=True))


def rpy(values):
    return dict(zip(("roll", "pitch", "yaw"), values, strict=True))


def numbers(message):
    return np.array([getattr(message, field.name) for field in message.DESCRIPTOR.fields])


def thing(number, position, angles=(0, 0, 0), size=(4, 2, 1.5), **more):
    dimension = dict(zip(("length", "width", "height"), size, strict=True))
    base = {"position": xyz(position), "orientation": rpy(angles), "dimension": dimension}
    return {"id": {"value": number}, "base": base | more}


def standing(number, x, y=0, size=CAR, **more):
    """On the ground."""
    return thing(number, (x, y, size[2] / 2), size=size, **more)


def car(number, x, y=0, **more):
    kind = {"type": "TYPE_VEHICLE", "vehicle_classification": {"type": "TYPE_CAR"}}
    return standing(number, x, y, **more) | kind


HOST = standing(7, 0)


def frame(*vehicles, host=7, time_ns=0, **more):
    named = {} if host is None else {"host_vehicle_id": {"value": host}}
    return GroundTruth(moving_object=vehicles, timestamp=timestamp(time_ns), **named, **more)


def drive(*vehicles, count, step_ns=STEP_NS, **more):
    return [frame(HOST, *vehicles, time_ns=n * step_ns, **more) for n in range(count)]


def measure(frames, *sensors, views=False, models=None, **rig):
    session = Session({"sensors": list(sensors), **rig}, views, models)
    made = [m for each in frames for m in session.sense(each.SerializeToString(), type(each))]
    return made + session.finish()


def sense_all(frames, seed=0, **sensor):
    return [
        SensorData.FromString(m.data) for m in measure(frames, {"name": "s"} | sensor, seed=seed)
    ]


def sense(truth, **sensor):
    return sense_all([truth], **ALL_ROUND | sensor)[0]


def true_ids(detections):
    return [number.value for each in detections for number in each.header.ground_truth_id]


def reference_rotation(angles):
    x, y, z = (cv2.Rodrigues(a * axis)[0] for a, axis in zip(angles, np.eye(3), strict=True))
    return z @ y @ x


def trace(messages):
    bodies = [message.SerializeToString() for message in messages]
    return b"".join(struct.pack("<I", len(body)) + body for body in bodies)
