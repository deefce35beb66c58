"""Checks of the NVIDIA driver and of NVENC."""

import re
from collections.abc import Iterator

from sensorloop.v1.encoder_pb2 import Backend
from sensorloop_cli.doctor.finding import Finding, Patient, Verdict

_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
_CURES = {
    "configured": "set encoder.backend to auto",
    "no_library": "pip install 'sensorloop[gpu]'",
    "no_driver": (
        "install the driver with its libnvidia-encode; "
        "a container also needs the GPU, with the capability `video`"
    ),
    "no_nvenc": "use a GPU that has NVENC; the A100, H100 and their like have none",
    "session_limit": "close other programs that encode on this GPU",
}


def driver(patient: Patient) -> Iterator[Finding]:
    if text := patient.read("proc/driver/nvidia/version"):
        version = re.search(r"\d+\.\d+[\d.]*", text)
        yield Finding(
            "driver", "ok", f"NVIDIA {version[0] if version else 'of an unknown version'}"
        )
    elif _has_card(patient):
        cure = "install NVIDIA's driver, and restart; `nvidia-smi` then lists the GPU"
        yield Finding("driver", "problem", "there is an NVIDIA GPU, and no driver is loaded", cure)
    else:
        cure = "without one, add `-f compose.yaml -f deploy/compose.no-gpu.yaml` to docker compose"
        yield Finding("driver", "advice", "no NVIDIA GPU was found; all runs on the CPU", cure)


def nvenc(patient: Patient) -> Iterator[Finding]:
    """The running encoder's own probe counts, since a container may not get what the host has."""
    if patient.loop and "encoder" in patient.loop.services():
        who, backend = "the encoder service", patient.loop.encoder_status().backend
    else:
        who, backend = "this program", _probe(patient)
    if backend.name == "nvenc":
        yield Finding("NVENC", "ok", f"{who} has encoded a test pattern on GPU {backend.gpu}")
        return
    wanted = patient.settings.encoder.backend == "nvenc"
    broken = backend.reason in ("no_driver", "probe_failed") and _has_card(patient)
    verdict: Verdict = "problem" if wanted or broken else "advice"
    cure = _CURES.get(backend.reason, "update the NVIDIA driver")
    yield Finding("NVENC", verdict, f"{who} encodes in software: {backend.detail}", cure)


def _probe(patient: Patient) -> Backend:
    from sensorloop_encoder import Encoder

    # Or it would refuse to start where it is told to use NVENC and cannot.
    with Encoder(patient.settings.encoder.model_copy(update={"backend": "auto"})) as encoder:
        return encoder.status().backend


def _has_card(patient: Patient) -> bool:
    devices = (
        path.relative_to(patient.root) for path in patient.root.glob("sys/bus/pci/devices/*")
    )
    return any(
        patient.read(f"{device}/vendor") == _NVIDIA
        and patient.read(f"{device}/class").startswith(_DISPLAY_CONTROLLER)
        for device in devices
    )
