"""The soak itself: rounds of visitors and of calm, under a load that never stops."""

import json
import shutil
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from benchmarks.processes import cpu_seconds, redis_server
from benchmarks.soak import clients, gauges, vehicle, visits
from benchmarks.soak.gauges import Gauge, History, Trend
from benchmarks.soak.ledger import unaccounted
from benchmarks.soak.member import PATIENCE_SECONDS, REPORT_SECONDS, Failure, Member, Tally
from benchmarks.soak.recordings import Archive
from benchmarks.soak.vehicle import REPLAY, Load
from sensorloop import Error
from sensorloop.services import SERVICES
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING, JobStatus
from sensorloop_cli.cluster import Cluster
from sensorloop_cli.gateway import gateway
from sensorloop_runtime import host
from sensorloop_runtime.config import Settings, load_settings
from sensorloop_runtime.transform import LINGER_SECONDS

# By then the services have let go of all that the visitors had.
CALM_SECONDS = LINGER_SECONDS + 1
READINGS, READING_SECONDS = 4, 0.2
# A long run is judged at every so many rounds, about half an hour, before a leak fills the host.
JUDGED_ROUNDS = 160


@dataclass
class Outcome:
    seconds: float = 0.0
    rounds: int = 0
    failures: list[str] = field(default_factory=list)
    visitors: Counter[str] = field(default_factory=Counter)
    """By fate."""
    channels: dict[str, dict[str, int]] = field(default_factory=dict)
    cores: dict[str, float] = field(default_factory=dict)
    disk: dict[str, float] = field(default_factory=lambda: {"written_mb": 0, "most_unsealed_mb": 0})
    trends: list[Trend] = field(default_factory=list)


def settings_for(folder: Path, config: Path | None) -> Settings:
    """Private services, with the file's other settings. The environment cannot redirect them."""
    taken = {"encoder", "preprocess", "recorder", "jobs", "shared_memory_mib"}
    given = load_settings(config).model_dump(include=taken)
    given["encoder"]["idle_seconds"] = 1
    given["recorder"]["retention"] = {"max_days": 1 / 86_400}
    own = {"port": host.free_port(), "http_port": host.free_port(), "data": folder}
    return Settings.model_validate(given | own | {"log_level": "warning"})


def soak(
    settings: Settings,
    load: Load,
    seconds: float,
    stop: threading.Event,
    on_round: Callable[[Outcome], None],
) -> Outcome:
    """Ends at the first failure, and leaves the data folder as it is then."""
    outcome = Outcome()
    with ExitStack() as stack:
        try:
            run = _Run(stack, settings, load, outcome)
            try:
                while not stop.is_set() and (
                    outcome.seconds < seconds or outcome.rounds < gauges.LEAST_ROUNDS
                ):
                    run.round()
                    on_round(outcome)
                    if outcome.rounds % JUDGED_ROUNDS == 0 and any(
                        trend.grows for trend in run.history.trends()
                    ):
                        break
                run.finish()
            finally:
                outcome.trends = list(run.history.trends())
        except (AssertionError, Error, psutil.Error, OSError) as error:
            outcome.failures.append(str(error))
    outcome.failures += [
        f"{t.owner}: {t.what} grew from {t.before:g} to {t.after:g}; {t.allowed:g} is allowed"
        for t in outcome.trends
        if t.grows
    ]
    if not (outcome.trends or outcome.failures):
        outcome.failures.append(f"it takes {gauges.LEAST_ROUNDS} rounds to judge growth")
    return outcome


def _up(settings: Settings, tally: Tally) -> None:
    host.start_logging("up", settings)
    with gateway(settings), Cluster(settings):
        while tally.goes_on(after=REPORT_SECONDS):
            pass


@contextmanager
def _services(settings: Settings) -> Iterator[Member]:
    with Member("up", partial(_up, settings)) as up:
        try:
            while not up.hear(REPORT_SECONDS).begun:
                pass
            yield up
        finally:
            with suppress(Failure):
                up.dismiss()


class _Run:
    def __init__(self, stack: ExitStack, settings: Settings, load: Load, outcome: Outcome) -> None:
        self.history = History()
        self._load, self._outcome = load, outcome
        self._told = Counter[str]()
        pids = {}
        if shutil.which("redis-server"):
            port = host.free_port()
            pids["redis"] = stack.enter_context(redis_server(port)).pid
            settings = Settings.model_validate(dict(settings) | {"redis": f"127.0.0.1:{port}"})
        self._settings = settings
        up = stack.enter_context(_services(settings))
        loop = self._loop = stack.enter_context(settings.connect())
        join = partial(visits.join, address=settings.address, load=load)
        # After an installation this compiles the kernels, which no live camera would wait for.
        with join(clients.preprocess_caller) as caller:
            caller.dismiss()
        self._witness = stack.enter_context(join(clients.witness))
        self._laggard = stack.enter_context(join(clients.laggard))
        vehicle.record_clip(loop, load)
        for job in vehicle.JOBS:
            loop.jobs.create(job)
        self._archive = Archive(loop, settings.data, load)
        self._vehicle = stack.enter_context(join(vehicle.vehicle))
        self._members = [up, self._vehicle, self._witness, self._laggard]
        self._pids = {name: loop.services()[name].pid for name in SERVICES}
        pids |= {member.name.removeprefix("the "): member.pid for member in self._members}
        self._processes = {n: psutil.Process(pid) for n, pid in (self._pids | pids).items()}
        self._processes["soak"] = psutil.Process()
        self._jobs = self._running().keys()
        self._log = stack.enter_context((settings.data.parent / "rounds.jsonl").open("w", 1))
        self._cpu = self._cpu_seconds()
        self._started = time.monotonic()

    def round(self) -> None:
        outcome = self._outcome
        planned = visits.plan(self._load.seed, outcome.rounds)
        self._told += visits.receive(planned, self._settings.address, self._load)
        outcome.visitors.update(visit.fate for visit in planned)
        calm_at = time.monotonic() + CALM_SECONDS
        self._check_services()
        self._archive.turn()
        self._await_flow()
        self._archive.check()
        self._until(lambda: None if self._archive.check_event() else "the ring's event has no seal")
        time.sleep(max(0, calm_at - time.monotonic()))
        readings = self._readings()
        self.history.add(readings)
        outcome.rounds += 1
        self._measure()
        named = {f"{owner}: {what}": round(value, 1) for (owner, what), value in readings.items()}
        print(json.dumps({"seconds": outcome.seconds} | named), file=self._log)

    def finish(self) -> None:
        """Stops the load, and accounts for every sample."""
        self._await_flow()
        counts = self._vehicle.dismiss().samples
        live = {name: counts[source] for name, source in self._load.sources.items()}
        played = self._loop.jobs.stop(REPLAY).outputs
        sent = live | {name: output.samples for name, output in played.items()}
        # What a fault still delays when its replay is stopped becomes a gap.
        due = live | {name: output.samples + output.missed for name, output in played.items()}
        for member, expected in (self._witness, due), (self._laggard, live):
            self._until(partial(_open_accounts, member, expected))
        got, lagged = self._witness.dismiss(), self._laggard.dismiss()
        ring = self._archive.close()
        recorded = self._archive.counts
        self._outcome.channels = {
            name: {
                "sent": count,
                "witness": got.samples[name],
                "recorded": recorded.get(name, 0),
                "laggard_lost": lagged.missed[name],
                "visitors_lost": self._told[name],
            }
            for name, count in sorted(sent.items())
        }
        for who, has in ("the takes", recorded), ("the ring", ring), ("the witness", got.samples):
            for name in recorded if has is not got.samples else sent:
                if has.get(name, 0) != sent[name]:
                    raise Failure(f"{name}: {has.get(name, 0)} of {sent[name]} reached {who}")
        if not lagged.missed.total():
            raise Failure("the load is too light: the laggard lost nothing, so no gap was checked")

    def _check_services(self) -> None:
        """Also removes the jobs and reports of visitors that have gone."""
        listed = self._loop.services()
        for name, pid in self._pids.items():
            if name not in listed or listed[name].pid != pid:
                raise Failure(f"the {name} service has died")
        running = self._running()
        for name in running.keys() - self._jobs:
            if name.startswith(clients.GUEST):
                self._loop.jobs.stop(name)
        for report in self._settings.data.glob(f"reports/{clients.GUEST}*.json"):
            report.unlink()
        for name in self._jobs - running.keys():
            if not name.startswith("take-"):
                raise Failure(f"the job {name} has ended: {self._loop.jobs.status(name).message}")
        metrics = f"http://127.0.0.1:{self._settings.http_port}/metrics"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics) as page:
            page.read()

    def _running(self) -> dict[str, JobStatus]:
        return {s.job.name: s for s in self._loop.jobs.list() if s.state == JOB_STATE_RUNNING}

    def _await_flow(self) -> None:
        """Until the witness has a sample from after this moment, on every channel."""
        now = {status.channel.name: status.samples for status in self._loop.channels().channels}
        names = [*self._load.sources, *(f"{REPLAY}/{name}" for name in vehicle.REPLAYED)]

        def silent() -> str | None:
            got = self._witness.hear().samples
            return next((f"{n} has fallen silent" for n in names if got[n] <= now.get(n, 0)), None)

        self._until(silent)

    def _until(self, problem: Callable[[], str | None]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while what := problem():
            for member in self._members:
                member.hear()
            if time.monotonic() > deadline:
                raise Failure(what)
            time.sleep(REPORT_SECONDS)

    def _readings(self) -> dict[Gauge, float]:
        """The least of a few, since frames are on their way at any moment."""
        least: dict[Gauge, float] = {}
        for _ in range(READINGS):
            time.sleep(READING_SECONDS)
            for member in self._members:
                member.hear()
            now = gauges.of_folder(self._settings.data)
            now["pool in use", gauges.SHARED] = self._loop.channels().pool_used_bytes / 1e6
            for name, process in self._processes.items():
                now |= gauges.of_process(name, process)
            least = {gauge: min(value, least.get(gauge, value)) for gauge, value in now.items()}
        return least

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: cpu_seconds([process]) for name, process in self._processes.items()}

    def _measure(self) -> None:
        """CPU and disk, up to the end of this round."""
        outcome, now = self._outcome, time.monotonic() - self._started
        outcome.cores = {
            name: round((seconds - self._cpu[name]) / now, 3)
            for name, seconds in self._cpu_seconds().items()
        }
        written, disk = self._archive.written_bytes() / 1e6, outcome.disk
        rate = (written - disk["written_mb"]) / (now - outcome.seconds)
        backlog = self._loop.recordings.status().seal_backlog_bytes / 1e6
        disk["slowest_round_mb_s"] = round(min(rate, disk.get("slowest_round_mb_s", rate)), 2)
        disk["most_unsealed_mb"] = round(max(backlog, disk["most_unsealed_mb"]), 1)
        disk["written_mb"], disk["mean_mb_s"] = round(written, 1), round(written / now, 2)
        outcome.seconds = round(now, 1)


def _open_accounts(member: Member, sent: Mapping[str, int]) -> str | None:
    report = member.hear()
    for name, count in unaccounted(sent, report.samples, report.missed).items():
        return f"{member.name}: {count} samples of {name} have neither come nor been counted"
    return None
