"""The one table of services, and where they are by default."""

import os
from pathlib import Path

ADDRESS_VARIABLE = "SENSORLOOP_ADDRESS"
DATA_VARIABLE = "SENSORLOOP_DATA"
BUS_PORT = 50051
HTTP_PORT = 8080

# The service for each sort of job, upstream first: the order in which they are stopped.
JOB_SERVICES = {
    "replay": "replay",
    "preprocess": "preprocess",
    "encode": "encoder",
    "sense": "osi",
    "record": "recorder",
}
SERVICES = (*JOB_SERVICES.values(), "bus")


def default_data_folder() -> Path:
    """Where recordings and jobs are kept unless `up` is told otherwise."""
    shared = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(os.environ.get(DATA_VARIABLE) or Path(shared) / "sensorloop")


def recording_folder(data_folder: Path, name: str) -> Path:
    return data_folder / "recordings" / name
