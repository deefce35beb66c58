"""Reading the kernel's clock discipline, PPS devices and PTP."""

import ctypes
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

SECOND_NS = 10**9
PMC_SECONDS = 2.0
PHC_READINGS = 5
# From <sys/timex.h>.
_TIME_ERROR, _STA_UNSYNC = 5, 0x40
_PULSE = re.compile(r"(\d+)\.(\d{9})#(\d+)")


class _Timex(ctypes.Structure):
    _fields_ = (
        ("modes", ctypes.c_uint),
        *((name, ctypes.c_long) for name in ("offset", "freq", "maxerror", "esterror")),
        ("status", ctypes.c_int),
        ("rest", ctypes.c_long * 32),
    )


class Kernel(NamedTuple):
    synchronized: bool
    max_error_ns: int


class Measurement(NamedTuple):
    number: int
    """Changes with each new pulse or message."""
    offset_ns: int
    """The host's time less the source's, less whole seconds."""


class SourceError(Exception):
    """Why a source gives no measurement."""


class TimeSources:
    """What Linux has. Tests put stand-ins in its place."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def kernel(self) -> Kernel:
        timex = _Timex()
        state = ctypes.CDLL(None).adjtimex(ctypes.byref(timex))
        synchronized = state not in (-1, _TIME_ERROR) and not timex.status & _STA_UNSYNC
        return Kernel(synchronized, timex.maxerror * 1000)

    def devices(self, kind: str) -> list[str]:
        return sorted(path.name for path in self._root.glob(f"sys/class/{kind}/{kind}*"))

    def pps(self, device: str) -> Measurement:
        """The host's clock stamps each pulse, and a pulse comes on the whole second."""
        try:
            found = _PULSE.match((self._root / "sys/class/pps" / device / "assert").read_text())
        except OSError as error:
            raise SourceError(f"it cannot be read: {error.strerror}") from None
        if not found or not int(found[3]):
            raise SourceError("it has had no pulse")
        return Measurement(int(found[3]), _within_a_second(int(found[2])))

    def ptp(self, device: str) -> Measurement:
        """The host against the device's clock, and that against the grandmaster.

        The first alone would hold as well for a device that runs free.
        """
        number, master_offset_ns = self._grandmaster()
        try:
            return Measurement(
                number, _within_a_second(self._phc_offset(device) + master_offset_ns)
            )
        except OSError as error:
            raise SourceError(f"/dev/{device} cannot be read: {error.strerror}") from None

    def _grandmaster(self) -> tuple[int, int]:
        if not (pmc := shutil.which("pmc")):
            raise SourceError("linuxptp's pmc is not installed, so its grandmaster is unknown")
        try:
            command = [pmc, "-u", "-b", "0", "GET TIME_STATUS_NP"]
            answer = subprocess.run(command, capture_output=True, text=True, timeout=PMC_SECONDS)
            fields = dict(re.findall(r"^\s*(\w+)\s+(\S+)\s*$", answer.stdout, re.MULTILINE))
            if fields["gmPresent"] != "true":
                raise SourceError("ptp4l has no grandmaster")
            return int(fields["ingress_time"]), int(fields["master_offset"])
        except (OSError, subprocess.TimeoutExpired, KeyError, ValueError):
            raise SourceError("ptp4l does not answer") from None

    def _phc_offset(self, device: str) -> int:
        """From the quickest of several readings, each between two of the host's clock."""
        fd = os.open(self._root / "dev" / device, os.O_RDONLY)
        try:
            readings = [
                (time.time_ns(), self.read_phc(fd), time.time_ns()) for _ in range(PHC_READINGS)
            ]
        finally:
            os.close(fd)
        before, there, after = min(readings, key=lambda reading: reading[2] - reading[0])
        return (before + after) // 2 - there

    def read_phc(self, fd: int) -> int:
        # The kernel's FD_TO_CLOCKID.
        return time.clock_gettime_ns(~fd << 3 | 3)


def _within_a_second(offset_ns: int) -> int:
    return (offset_ns + SECOND_NS // 2) % SECOND_NS - SECOND_NS // 2
