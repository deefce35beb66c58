"""`up` and `serve`."""

import logging
import sys
from importlib import import_module
from pathlib import Path

from sensorloop.errors import Error, InvalidError
from sensorloop.services import SERVICES
from sensorloop_cli.cluster import Cluster
from sensorloop_cli.gateway import gateway
from sensorloop_cli.signals import stop_signal
from sensorloop_runtime import host
from sensorloop_runtime.config import LOOPBACK, Settings, load_settings

log = logging.getLogger(__name__)


def up(config: Path | None, port: int | None, http_port: int | None, data: Path | None) -> None:
    settings = load_settings(config, port=port, http_port=http_port, data=data)
    host.start_logging("up", settings)
    stop = stop_signal()
    host.check_port(settings.port, "--port")
    with gateway(settings) as http_port, Cluster(settings, stop):
        if not stop.is_set():
            metrics = f"http://{LOOPBACK}:{http_port}/metrics"
            print(f"ready: bus {settings.address}, {metrics}, data in {settings.data}", flush=True)
        stop.wait()


def serve(
    name: str, config: Path | None, port: int | None, data: Path | None, supervised: bool
) -> None:
    """When `supervised`, this is a child of `Cluster`, which hears on stdout why it failed."""
    if name not in SERVICES:
        raise InvalidError(f"there is no service {name!r}; choose from {', '.join(SERVICES)}")
    install = import_module(f"sensorloop_{name}.servicer").install
    if not supervised:
        host.run(name, load_settings(config, port=port, data=data), install, lifeline=None)
        return
    try:
        host.run(name, Settings.model_validate_json(input()), install, sys.stdin.fileno())
    except Error as error:
        print(str(error)[:4096])
        sys.exit(1)
