"""The one table of services, and where they are by default."""

import os
from pathlib import Path

ADDRESS_VARIABLE = "SENSORLOOP_ADDRESS"
DATA_VARIABLE = "SENSORLOOP_DATA"
TOKEN_VARIABLE = "SENSORLOOP_TOKEN"
CA_VARIABLE = "SENSORLOOP_CA_FILE"

BUS_PORT = 50051
HTTP_PORT = 8080
# All fixed ports, by container, with the variables that move them. Other services take free ones.
PORTS = {
    "bus": (BUS_PORT, "SENSORLOOP_PORT"),
    "gateway": (HTTP_PORT, "SENSORLOOP_HTTP_PORT"),
    # Not 6379, which a workstation's own Redis may have.
    "redis": (16379, "SENSORLOOP_REDIS_PORT"),
    "prometheus": (9090, "SENSORLOOP_PROMETHEUS_PORT"),
    "grafana": (3000, "SENSORLOOP_GRAFANA_PORT"),
}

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


def gathered_folder(data_folder: Path, name: str) -> Path:
    """Where the parts of a recording of several hosts are brought together, to be read."""
    return data_folder / "gathered" / name
