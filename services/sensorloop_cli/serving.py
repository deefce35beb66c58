"""`up` and `serve`."""

import logging
import sys
from importlib import import_module
from pathlib import Path

from sensorloop.errors import Error, InvalidError
from sensorloop.services import SERVICES
from sensorloop_cli.cluster import Cluster
from sensorloop_cli.signals import stop_signal
from sensorloop_runtime import host
from sensorloop_runtime.config import Settings, load_settings

log = logging.getLogger(__name__)

GATEWAY = "gateway"


def up(config: Path | None, **options: object) -> None:
    from sensorloop_cli.gateway import gateway

    settings = load_settings(config, **options)
    host.start_logging("up", settings)
    stop = stop_signal()
    host.check_port(settings.port, "--port", str(settings.listen))
    with gateway(settings) as url, Cluster(settings, stop):
        if not stop.is_set():
            print(
                f"ready: bus {settings.address}, {url}/metrics, data in {settings.data}", flush=True
            )
        stop.wait()


def serve(name: str, config: Path | None, supervised: bool, **options: object) -> None:
    """When `supervised`, this is a child of `Cluster`, which hears on stdout why it failed."""
    if name == GATEWAY:
        _serve_gateway(load_settings(config, **options))
        return
    if name not in SERVICES:
        choices = ", ".join([*SERVICES, GATEWAY])
        raise InvalidError(f"there is no service {name!r}; choose from {choices}")
    install = import_module(f"sensorloop_{name}.servicer").install
    if not supervised:
        host.run(name, load_settings(config, **options), install, lifeline=None)
        return
    try:
        host.run(name, Settings.model_validate_json(input()), install, sys.stdin.fileno())
    except Error as error:
        print(str(error)[:4096])
        sys.exit(1)


def _serve_gateway(settings: Settings) -> None:
    from sensorloop_cli.gateway import gateway

    host.start_logging(GATEWAY, settings)
    stop = stop_signal()
    with gateway(settings) as url:
        log.info("serving on %s", url)
        stop.wait()
