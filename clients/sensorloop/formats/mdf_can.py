"""What ASAM's standard for bus logging calls the parts of a CAN frame."""

import numpy as np

from sensorloop.layouts import CanFlag

EVENTS = {"CAN_DataFrame": 0, "CAN_RemoteFrame": CanFlag.REMOTE, "CAN_ErrorFrame": CanFlag.ERROR}
BITS = {
    "IDE": CanFlag.EXTENDED,
    "EDL": CanFlag.FD,
    "BRS": CanFlag.BITRATE_SWITCH,
    "ESI": CanFlag.ERROR_STATE,
    "Dir": CanFlag.TRANSMITTED,
}
LENGTHS = np.array([*range(9), 12, 16, 20, 24, 32, 48, 64])
"""By a CAN FD frame's DLC."""
