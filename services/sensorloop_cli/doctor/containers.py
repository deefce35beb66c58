"""Checks of Docker: its engine, the NVIDIA runtime, and the containers of compose.yaml."""

import shutil
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from sensorloop.errors import Error
from sensorloop.extras import extra
from sensorloop_cli.doctor.finding import Finding, Patient

ANSWER_SECONDS = 5
PROJECT = "com.docker.compose.project=sensorloop"
_SERVICE = "com.docker.compose.service"
# With either, the engine hands out GPUs even if it lists no runtime for them.
_HOOKS = "nvidia-container-runtime-hook", "nvidia-cdi-hook"


def docker(patient: Patient) -> Iterator[Finding]:
    try:
        with extra("docker", "checking Docker"):
            from docker import errors, from_env
    except Error as error:
        yield Finding("Docker", "advice", "it was not checked", str(error))
        return
    try:
        with closing(from_env(timeout=ANSWER_SECONDS)) as client:
            info = client.info()
            listed = client.containers.list(
                all=True, filters={"label": PROJECT}, ignore_removed=True
            )
    except (errors.DockerException, OSError) as error:
        if "Permission denied" in str(error):
            cure = "join the group docker with `sudo usermod -aG docker $USER`, and log in again"
            yield Finding("Docker", "advice", "this user may not use the engine", cure)
        else:
            cure = "install and start Docker Engine; `sensorloop up` needs none"
            yield Finding("Docker", "advice", "no engine answers", cure)
        return
    yield _engine(info)
    yield _runtime(patient, info)
    yield from _health([container.attrs for container in listed])


def _engine(info: dict[str, Any]) -> Finding:
    detail = f"engine {info.get('ServerVersion')} on {info.get('OperatingSystem')}"
    if "Docker Desktop" in detail or "name=rootless" in (info.get("SecurityOptions") or ()):
        cure = "use the system's Docker Engine, whose containers can share this host's network"
        return Finding("Docker", "problem", f"{detail} has a network of its own", cure)
    return Finding("Docker", "ok", detail)


def _runtime(patient: Patient, info: dict[str, Any]) -> Finding:
    if "nvidia" in (info.get("Runtimes") or ()) or any(map(shutil.which, _HOOKS)):
        return Finding("NVIDIA runtime", "ok", "containers can have the GPU")
    if patient.read("proc/driver/nvidia/version"):
        cure = (
            "install nvidia-container-toolkit, run `sudo nvidia-ctk runtime configure "
            "--runtime=docker`, and restart Docker"
        )
        return Finding("NVIDIA runtime", "problem", "containers cannot have the GPU", cure)
    return Finding("NVIDIA runtime", "advice", "there is none", "use deploy/compose.no-gpu.yaml")


def _health(containers: list[dict[str, Any]]) -> Iterator[Finding]:
    states = {c["Config"]["Labels"].get(_SERVICE, c["Name"]): c["State"] for c in containers}
    if not any(state["Status"] != "exited" or state["ExitCode"] for state in states.values()):
        yield Finding("containers", "advice", "none runs", "run `docker compose up`")
        return
    troubles = {name: text for name, state in states.items() if (text := _trouble(name, state))}
    for name, text in sorted(troubles.items()):
        cure = f"read `docker compose logs {name}`; then run `docker compose up -d {name}`"
        yield Finding("containers", "problem", f"{name} {text}", cure)
    if not troubles:
        running = sum(state["Status"] == "running" for state in states.values())
        yield Finding("containers", "ok", f"{running} run, and none is unhealthy")


def _trouble(name: str, state: dict[str, Any]) -> str:
    if state["Status"] == "running":
        return "is unhealthy" if (state.get("Health") or {}).get("Status") == "unhealthy" else ""
    if state.get("OOMKilled"):
        return "has run out of memory"
    if state["Status"] == "exited":
        done = name in ("init", "demo") and not state["ExitCode"]
        return "" if done else f"has ended with status {state['ExitCode']}"
    return ": ".join(filter(None, [f"is {state['Status']}", state.get("Error")]))
