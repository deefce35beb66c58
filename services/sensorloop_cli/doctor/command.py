"""Runs the checks, and reports."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import sensorloop
from sensorloop.errors import AccessError, Error, TlsError, UnavailableError
from sensorloop_cli.doctor import containers, disk, gpu, kernel, services
from sensorloop_cli.doctor.finding import Check, Finding, Patient
from sensorloop_cli.output import print_json, printable
from sensorloop_runtime.config import load_settings

CHECKS: list[Check] = [
    gpu.driver,
    gpu.nvenc,
    containers.docker,
    services.running,
    services.ports,
    services.shared_memory,
    services.redis,
    disk.free_space,
    disk.mount_options,
    disk.speed,
    kernel.irqbalance,
    kernel.isolated_cpus,
    kernel.preemption,
    kernel.clock,
]


def doctor(
    config: Path | None,
    data: Path | None,
    seconds: float,
    need: float | None,
    address: str | None,
    as_json: bool,
) -> None:
    settings, loop, refusal = load_settings(config, data=data), None, ""
    try:
        loop = settings.connect() if config and not address else sensorloop.connect(address)
    except (AccessError, TlsError) as error:
        refusal = str(error)
    except UnavailableError:
        pass
    with loop or nullcontext():
        if loop and not (config or data) and (bus := loop.services().get("bus")):
            settings = settings.model_copy(update={"data": Path(bus.data_folder)})
        _report(Patient(settings, seconds, need, loop=loop, refusal=refusal), as_json)


def _report(patient: Patient, as_json: bool) -> None:
    findings = []
    for finding in examine(patient):
        findings.append(finding)
        if not as_json:
            print(printable(f"{finding.verdict:8} {finding.check:14} {finding.detail}"), flush=True)
            if finding.cure:
                print(printable(f"{'':23} cure: {finding.cure}"))
    if as_json:
        print_json([asdict(finding) for finding in findings])
    if problems := [finding.check for finding in findings if finding.verdict == "problem"]:
        raise Error(f"there is a problem with: {', '.join(problems)}")


def examine(patient: Patient) -> Iterator[Finding]:
    """A check that fails is a finding too, and the others still run."""
    for check in CHECKS:
        try:
            yield from check(patient)
        except Error as error:
            name = check.__name__.replace("_", " ")
            yield Finding(name, "problem", str(error), "remove that cause, and run doctor again")
