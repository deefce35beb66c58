"""Checks of how the kernel schedules, and of its clock."""

import time
from collections.abc import Iterator

from sensorloop_cli.doctor.finding import Finding, Patient
from sensorloop_recorder import host_clock
from sensorloop_recorder.time_sources import TimeSources

# Enough for the pulses that a judgement needs.
CLOCK_SECONDS = host_clock.LEAST_MEASUREMENTS + 1.5


def irqbalance(patient: Patient) -> Iterator[Finding]:
    names = (patient.read(f"proc/{p.name}/comm") for p in patient.root.glob("proc/[0-9]*"))
    if "irqbalance" not in names:
        yield Finding("irqbalance", "ok", "it is not running, so interrupts stay where they are")
        return
    cpus = ",".join(map(str, patient.settings.recorder.cpus)) or "the recorder's CPUs"
    cure = f"set IRQBALANCE_BANNED_CPULIST to {cpus}, or `systemctl disable --now irqbalance`"
    yield Finding("irqbalance", "advice", "it runs, and may move interrupts onto any CPU", cure)


def isolated_cpus(patient: Patient) -> Iterator[Finding]:
    text = patient.read("sys/devices/system/cpu/isolated")
    spans = [[int(end) for end in span.split("-")] for span in text.split(",") if span]
    isolated = {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}
    pinned = set(patient.settings.recorder.cpus)
    if pinned and pinned <= isolated:
        yield Finding("isolated CPUs", "ok", f"{text}, and the recorder is pinned there")
    elif isolated:
        detail = f"{text}, and the recorder is not pinned there"
        yield Finding("isolated CPUs", "advice", detail, "list them in recorder.cpus")
    else:
        cure = "if other programs crowd the recorder, boot with isolcpus= and set recorder.cpus"
        yield Finding("isolated CPUs", "advice", "none", cure)


def preemption(patient: Patient) -> Iterator[Finding]:
    version = patient.read("proc/sys/kernel/version")
    if patient.read("sys/kernel/realtime") == "1" or "PREEMPT_RT" in version.split():
        yield Finding("PREEMPT_RT", "ok", "this is a real-time kernel")
    else:
        cure = "for bounded delays, boot a PREEMPT_RT kernel and set recorder.realtime_priority"
        yield Finding("PREEMPT_RT", "advice", "this is no real-time kernel", cure)


def clock(patient: Patient) -> Iterator[Finding]:
    limits = patient.settings.recorder.clock_limits
    monitor = host_clock.HostClockMonitor(limits, TimeSources(patient.root))
    deadline = time.monotonic() + CLOCK_SECONDS
    while (state := monitor.poll()).sources and time.monotonic() < deadline:
        time.sleep(host_clock.POLL_SECONDS)
    cure = "discipline the clock with chrony and a PPS, or with ptp4l and phc2sys"
    if state.sync_source != "internal":
        yield Finding("clock", "ok", f"the host follows {state.sync_source}")
    else:
        kernel = "synchronised" if state.kernel_synchronized else "not synchronised"
        yield Finding("clock", "advice", f"no source is verified; the kernel is {kernel}", cure)
    for source in state.sources:
        if source.problem:
            yield Finding("clock", "advice", f"{source.device}: {source.problem}", cure)
