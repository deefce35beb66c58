"""SUMO's library and programs, from the extra `sumo`."""

import os
import sys
import tempfile
from pathlib import Path

from sensorloop.errors import Error, InvalidError
from sensorloop.extras import extra

with extra("sumo", "the bridge to SUMO"):
    import sumo

    try:
        import libsumo
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        packages = "libgl1 libx11-6 libxext6 libxrender1 libatomic1"
        raise Error(f"SUMO cannot load ({error}); on Debian, install {packages}") from None

NAME = "org.eclipse.sumo"
NETCONVERT = Path(sumo.SUMO_HOME) / "bin" / "netconvert"
REFUSALS: tuple[type[Exception], ...] = libsumo.TraCIException, libsumo.FatalTraCIError

__all__ = ["NAME", "NETCONVERT", "REFUSALS", "libsumo", "start"]


def start(options: list[str]) -> None:
    """SUMO prints why it cannot start, and raises only that it cannot."""
    with tempfile.TemporaryFile("w+", errors="replace") as said, os.fdopen(os.dup(2)) as stderr:
        os.dup2(said.fileno(), 2)
        try:
            libsumo.start(["sumo", *options])
        except REFUSALS as refusal:
            said.seek(0)
            cause = said.read().partition("Error: ")[2] or str(refusal)
            raise InvalidError(f"SUMO: {' '.join(cause.split()):.500}") from None
        finally:
            os.dup2(stderr.fileno(), 2)
        said.seek(0)
        sys.stderr.write(said.read())
    if not libsumo.simulation.isLoaded():
        raise InvalidError("SUMO: these options start no simulation")
