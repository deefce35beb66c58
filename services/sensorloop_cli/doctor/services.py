"""Checks of what the services need: shared memory, ports and Redis."""

import os
import re
from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families

from sensorloop.errors import ConflictError, UnavailableError
from sensorloop.services import PORTS, SERVICES
from sensorloop_cli.doctor.finding import Finding, Patient, Verdict
from sensorloop_cli.output import size_text
from sensorloop_runtime.host import check_port
from sensorloop_runtime.mirror import Store

_REDIS_CURE = "start it, or correct the settings `redis` and `redis_password_file`"


def running(patient: Patient) -> Iterator[Finding]:
    if patient.refusal:
        cure = "give this program the bus's token and certificate; see docs/access.md"
        yield Finding("services", "problem", patient.refusal, cure)
    elif not (loop := patient.loop):
        cure = "run `docker compose up` or `sensorloop up`, and doctor again to check them too"
        yield Finding("services", "advice", "no bus answers", cure)
    elif down := [name for name in SERVICES if not loop.monitor.is_ready(name)]:
        cure = f"read the log: `docker compose logs {down[0]}`, or what `sensorloop up` prints"
        yield Finding("services", "problem", f"not ready: {', '.join(down)}", cure)
    else:
        yield Finding("services", "ok", f"all are ready at {loop.address}")


def shared_memory(patient: Patient) -> Iterator[Finding]:
    pool = patient.settings.shared_memory_mib << 20
    if loop := patient.loop:
        with loop.subscribe("doctor/nothing", latest=True):
            bus = loop.channels()
        pool = bus.pool_bytes - bus.pool_used_bytes
        if not any(s.shared_memory for s in bus.subscribers if s.start.client == loop.client):
            cure = "run the program on the bus's host, and any container with the host's network"
            yield Finding("shared memory", "advice", "not in reach; payloads are copied", cure)
            return
    else:
        try:
            os.close(os.memfd_create("doctor", os.MFD_ALLOW_SEALING))
        except OSError as error:
            cure = "allow the system call memfd_create in the sandbox that sensorloop runs in"
            yield Finding("shared memory", "problem", f"memfd: {error.strerror}", cure)
            return
    found = re.search(r"MemAvailable:\s*(\d+)", patient.read("proc/meminfo"))
    if found and (available := int(found[1]) << 10) < pool:
        detail = f"the pool can grow by {size_text(pool)}, and {size_text(available)} is available"
        yield Finding("shared memory", "problem", detail, "free memory, or lower shared_memory_mib")
    else:
        reach = "in reach" if loop else "can be made"
        yield Finding("shared memory", "ok", f"{reach}, with room for {size_text(pool)}")


def ports(patient: Patient) -> Iterator[Finding]:
    if patient.loop or patient.refusal:
        yield Finding("ports", "ok", "the bus has its port")
        return
    own = {"bus": patient.settings.port, "gateway": patient.settings.http_port}
    free = []
    for name, (default, variable) in PORTS.items():
        given = os.environ.get(variable, "")
        port = own.get(name, int(given) if given.isdecimal() and int(given) < 65536 else default)
        try:
            check_port(port, "")
            free.append(str(port))
        except ConflictError:
            cure = f"stop what `ss -ltnp` shows there, or set {variable} to another port"
            # Only compose.yaml has the others.
            verdict: Verdict = "problem" if name in own else "advice"
            yield Finding("ports", verdict, f"{port}, for {name}, is in use", cure)
    if len(free) == len(PORTS):
        yield Finding("ports", "ok", f"{', '.join(free)} are free")


def redis(patient: Patient) -> Iterator[Finding]:
    """Running services are asked, since they have the password."""
    if patient.loop:
        families = text_string_to_metric_families(patient.loop.monitor.metrics("bus"))
        for sample in (s for f in families if f.name == "sensorloop_redis_up" for s in f.samples):
            if sample.value:
                yield Finding("Redis", "ok", f"the bus reaches it at {sample.labels['redis']}")
            else:
                detail = f"the bus cannot use it at {sample.labels['redis']}; its log says why"
                yield Finding("Redis", "problem", detail, _REDIS_CURE)
            return
    elif patient.settings.redis:
        try:
            with (store := Store(patient.settings)).client() as client:
                client.ping()
            yield Finding("Redis", "ok", f"it answers at {store.place}")
        except UnavailableError as error:
            yield Finding("Redis", "problem", str(error), _REDIS_CURE)
        return
    yield Finding("Redis", "ok", "none is set, so jobs are kept in the data folder alone")
