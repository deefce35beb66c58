"""How candump and MDF's bus logging store the flags of a CAN frame."""

import numpy as np

from sensorloop.layouts import CanFlag

ERROR_BIT = 1 << 29
"""In SocketCAN's id."""
FD_SHIFT = CanFlag.BITRATE_SWITCH.bit_length() - 1
"""It has the bit-rate switch and the error state in its two lowest bits."""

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
