"""SUMO's library and programs, from the extra `sumo`."""

from pathlib import Path

from sensorloop.errors import Error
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

__all__ = ["NAME", "NETCONVERT", "REFUSALS", "libsumo"]
