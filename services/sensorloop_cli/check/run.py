"""One run of a case: jobs, the algorithm, the drive in lockstep, and the verdicts."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from sensorloop.bus.connection import Connection
from sensorloop.channel import Channel, matches
from sensorloop.errors import Error, InvalidError, WaitError
from sensorloop.protobuf import as_dict
from sensorloop.rec.recording import Recording
from sensorloop.services import default_data_folder, recording_folder
from sensorloop.v1.job_pb2 import JOB_STATE_RUNNING
from sensorloop_cli.check import frames
from sensorloop_cli.check.algorithm import Algorithm, tail
from sensorloop_cli.check.case import Case
from sensorloop_cli.check.conductor import Conductor
from sensorloop_cli.check.drive import Drive, RecordedDrive
from sensorloop_cli.check.evidence import Evidence
from sensorloop_cli.check.results import Run, Verdict
from sensorloop_cli.check.run_log import RunLog
from sensorloop_cli.check.watch import Watch
from sensorloop_cli.private import PrivateServices
from sensorloop_replay import selection

COMPLETION = "runs to the end"


class Runner:
    """A mistake in the case raises. What the algorithm or a job does wrong is a verdict."""

    def __init__(self, case: Case, home: Path, services: PrivateServices, folder: Path) -> None:
        """`home` is where the case's paths start, and `folder` an empty one for what it leaves."""
        self._case, self._home, self._services, self._folder = case, home, services, folder
        self._outputs: set[str] = set()
        self._doubtful: set[str] = set()
        self._is_over = False
        """Whether the drive was played as far as it goes, so that it can be judged."""
        # It is asked for each batch.
        self._keeps = cache(self._is_kept)

    def run(self, result: Run, illustrated: bool) -> None:
        case, started = self._case, time.monotonic()
        for assertion in case.assertions:
            assertion.prepare(self._home)
        with closing(self._drive()) as drive:
            result.drive = drive.describe() | {"seed": case.seed}
            result.verdicts = [self._play(drive, result)]
            result.faults = [
                as_dict(each.fault) | {"samples": each.samples} for each in drive.injector.history()
            ]
            result.notes += [
                f"the fault {each['type']} on {each['channel']} has touched no sample"
                for each in result.faults
                if self._is_over and not each["samples"]
            ]
            if self._is_over:
                with (
                    Recording(self._folder / "run.rec") as run,
                    closing(
                        Evidence(drive, run, self._outputs, self._doubtful, self._folder)
                    ) as evidence,
                ):
                    result.verdicts += [
                        each.judge(evidence, self._home) for each in case.assertions
                    ]
                    if illustrated:
                        frames.illustrate(result, evidence)
        result.seconds = time.monotonic() - started

    def _drive(self) -> Drive:
        case, faults = self._case, self._case.placed_faults(self._home)
        if case.recording:
            given = os.path.expanduser(case.recording.path)  # noqa: PTH111
            places = self._home / given, recording_folder(default_data_folder(), given)
            path = next(filter(os.path.exists, places), places[0])
            return RecordedDrive(case.recording, path, faults, case.seed)
        from sensorloop_cli.check.simulation import SimulatedDrive

        assert case.simulator
        path = self._folder / "drive.rec"
        return SimulatedDrive(case.simulator, self._home, path, faults, case.seed)

    def _play(self, drive: Drive, result: Run) -> Verdict:
        services = self._services
        try:
            services.need(self._case.needed_services)
            services.use_models(self._home)
            loop = services.connect(name="the check")
            try:
                return self._start(drive, loop, result)
            finally:
                # The bus may be what has failed.
                with suppress(Error):
                    loop.close()
        finally:
            (services.reset if self._is_over else services.discard)()

    def _start(self, drive: Drive, loop: Connection, result: Run) -> Verdict:
        case, log = self._case, self._folder / "algorithm.log"
        for job in case.seeded_jobs():
            try:
                loop.jobs.create(job)
            except Error as error:
                raise type(error)(f"the job {job.name}: {error}") from None
        if not case.command:
            return self._conduct(drive, loop, Watch(loop, None, case), result)
        environment = self._services.environment | {"SENSORLOOP_SEED": str(case.seed)} | case.env
        with Algorithm(case.command, self._home, environment, log) as algorithm:
            verdict = self._conduct(drive, loop, Watch(loop, algorithm, case), result)
            # Before it is told to end, which can make it say anything.
            result.log = tail(log)
        return verdict

    def _conduct(self, drive: Drive, loop: Connection, watch: Watch, result: Run) -> Verdict:
        zero_ns = drive.start_ns + drive.offset_ns
        conductor = Conductor(loop, drive.names, zero_ns, watch.during_step)
        path = self._folder / "run.rec"
        with closing(RunLog(path, drive, self._keeps)) as log, closing(conductor):
            conductor.listeners.append(log.hear)
            try:
                watch.await_start()
                played = self._played(drive, loop, watch.patterns)
                drive.play(conductor, played)
                watch.at_end()
                log.declare(conductor.outputs())
                self._outputs |= log.digests.keys()
                self._check_jobs(loop, result)
                self._check_inputs(drive, played, watch, result)
                self._check_strays(drive, watch)
                result.notes += drive.notes() if self._case.command else []
                verdict, self._is_over = _completion(drive, conductor.steps), True
            except InvalidError:
                raise
            except Error as error:
                conductor.hear_out()
                second = drive.axis.seconds(drive.start_ns + conductor.elapsed_ns)
                # One that has closed its subscription is missed only at the next sample for it.
                word = "at" if isinstance(error, WaitError) else "by"
                when = f"{word} {second:.3f} s: " if conductor.steps else ""
                with suppress(Error):
                    self._check_jobs(loop, result)
                cause = watch.explain(error)
                verdict = Verdict(COMPLETION, False, when + cause, second if when else None)
        result.steps = conductor.steps
        result.outputs = {
            name: {"samples": digest.samples, "sha256": digest.hexdigest()}
            for name, digest in sorted(log.digests.items())
        }
        return verdict

    def _played(self, drive: Drive, loop: Connection, subscribed: Sequence[str]) -> list[Channel]:
        """The drive's channels that somebody takes, less those that are published afresh."""
        bus, names = loop.channels(), drive.names
        published = [selection.as_published(channel, names) for channel in drive.channels]
        afresh = {status.channel.name for status in bus.channels}
        afresh |= set(selection.derived_afresh(published, bus.subscribers))
        self._outputs |= afresh
        offered = [channel for channel in drive.channels if names[channel.name] not in afresh]
        taken = [channel for channel in offered if matches(names[channel.name], subscribed)]
        if subscribed and not taken:
            raise _unmatched("the drive", subscribed, (names[c.name] for c in offered))
        if self._case.command and self._case.recording:
            # An output can be opened late, and a build that is broken may never open it.
            inputs = [*self._case.reference, *(p for p in subscribed if p != "*")]
            self._doubtful = {name for name in names.values() if not matches(name, inputs)}
            self._doubtful -= {self._case.recording.clock_channel}
        kept = {name for name in names.values() if self._keeps(name, True)}
        kept -= {n for each in self._case.assertions for n in each.channels} & self._doubtful
        played = [c for c in offered if c in taken or names[c.name] in kept]
        if idle := drive.injector.keep_to(taken if self._case.command else played):
            raise InvalidError(
                f"the fault {idle.type} would have no effect: nobody takes {idle.channel} from the "
                "drive. For a channel that a job derives, put it on that job's input"
            )
        return played

    def _is_kept(self, name: str, of_drive: bool) -> bool:
        case = self._case
        asserted = [a for a in case.assertions if a.delivered or not of_drive]
        if any(name in assertion.channels for assertion in asserted):
            return True
        return not of_drive if case.record is None else matches(name, case.record)

    def _check_inputs(
        self, drive: Drive, played: Sequence[Channel], watch: Watch, result: Run
    ) -> None:
        """An algorithm that gets nothing does nothing wrong, and must not pass for that."""
        names = sorted({*self._outputs, *(drive.names[channel.name] for channel in played)})
        idle = [each for each in watch.patterns if not any(matches(name, [each]) for name in names)]
        if (own := watch.own_patterns) and {*own} <= {*idle}:
            raise _unmatched("the run", own, names)
        result.notes += [f"no channel matches the subscription to {each}" for each in idle]

    def _check_strays(self, drive: Drive, watch: Watch) -> None:
        judged = {name for assertion in self._case.assertions for name in assertion.channels}
        for name, publisher in sorted(watch.strays.items()):
            if name in judged or matches(name, drive.inputs):
                raise Error(
                    f"{publisher} publishes {name} and subscribes to nothing, so what comes would "
                    "depend on its speed; publish on the connection that subscribes"
                )

    def _check_jobs(self, loop: Connection, result: Run) -> None:
        latest = {status.job.name: status for status in loop.jobs.list()}
        for status in (latest[job.name] for job in self._case.jobs if job.name in latest):
            note = f"the job {status.job.name}: {status.message}"
            if status.message and note not in result.notes:
                result.notes.append(note)
            if status.state != JOB_STATE_RUNNING:
                raise Error(note)


def _completion(drive: Drive, steps: int) -> Verdict:
    if not drive.ending:
        return Verdict(COMPLETION, True, f"{steps:,} steps")
    second = drive.axis.seconds(drive.axis.last_ns)
    return Verdict(COMPLETION, False, f"at {second:.3f} s: {drive.ending}", second)


def _unmatched(owner: str, patterns: Sequence[str], names: Iterable[str]) -> Error:
    has = ", ".join(list(dict.fromkeys(names))[:20])
    return Error(f"nothing in {owner} matches {', '.join(patterns)}; it has {has}")
