"""A round's visitors: when each comes, and what becomes of it."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from benchmarks.soak.clients import VISITORS, Role
from benchmarks.soak.member import PATIENCE_SECONDS, REPORT_SECONDS, Failure, Member, Tally
from benchmarks.soak.vehicle import Load
from sensorloop import Connection

ARRIVAL_SECONDS = 4.0
WORK_SECONDS, STALL_SECONDS = (0.1, 1.0), (0.3, 2.0)
# The signals that a visitor gets, each after a while. One that lives is then asked to leave.
FATES = {
    "left": (),
    "stalled and left": (signal.SIGSTOP, signal.SIGCONT),
    "killed": (signal.SIGKILL,),
    "stalled and killed": (signal.SIGSTOP, signal.SIGKILL),
}


class Visit(NamedTuple):
    role: Role
    fate: str
    arrival: float
    work: float
    stall: float


def plan(seed: int, round_number: int) -> list[Visit]:
    """Each role once. It meets every fate in any four rounds in a row."""
    shifts, dice = random.Random(seed), random.Random(f"{seed} {round_number}")
    return [
        Visit(
            role,
            list(FATES)[(round_number + shifts.randrange(len(FATES))) % len(FATES)],
            dice.uniform(0, ARRIVAL_SECONDS),
            dice.uniform(*WORK_SECONDS),
            dice.uniform(*STALL_SECONDS),
        )
        for role in VISITORS
    ]


def join(role: Role, address: str, load: Load) -> Member:
    """Returns when the client is at work."""
    name = role.__name__.replace("_", " ")
    member = Member(f"the {name}", partial(_connected, role, address, load))
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while not member.hear(REPORT_SECONDS).begun:
            if time.monotonic() > deadline:
                raise Failure(f"{member.name} has got nowhere in {PATIENCE_SECONDS:g} s")
    except BaseException:
        member.__exit__()
        raise
    return member


def receive(visits: list[Visit], address: str, load: Load) -> Counter[str]:
    """Returns when all have gone, with the samples that they were told they had lost."""

    def attend(visit: Visit) -> Counter[str]:
        time.sleep(visit.arrival)
        with join(visit.role, address, load) as member:
            time.sleep(visit.work)
            for number in FATES[visit.fate]:
                member.signal(number)
                time.sleep({signal.SIGSTOP: visit.stall, signal.SIGCONT: visit.work}.get(number, 0))
            return member.dismiss().missed

    with ThreadPoolExecutor(len(visits)) as threads:
        return sum(threads.map(attend, visits), Counter[str]())


def _connected(role: Role, address: str, load: Load, tally: Tally) -> None:
    with Connection(address, name=role.__name__) as loop:
        role(loop, load, tally)
