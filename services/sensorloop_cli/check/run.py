"""One run of a case: jobs, the algorithm, the drive in lockstep, and the verdicts."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from sensorloop.bus.connection import Connection
from sensorloop.channel import Channel, matches
from sensorloop.errors import Error, InvalidError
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
            if result.passed:
                with (
                    Recording(self._folder / "run.rec") as run,
                    closing(Evidence(drive, run, self._outputs, self._folder)) as evidence,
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
        services, completed = self._services, False
        try:
            services.need(self._case.needed_services)
            services.use_models(self._home)
            loop = services.connect(name="the check")
            try:
                verdict = self._start(drive, loop, result)
            finally:
                # The bus may be what has failed.
                with suppress(Error):
                    loop.close()
            completed = verdict.passed
        finally:
            (services.reset if completed else services.discard)()
        return verdict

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
        with closing(RunLog(path, drive.offsets, self._keeps)) as log, closing(conductor):
            conductor.listeners.append(log.hear)
            try:
                watch.await_start()
                played = self._played(drive, loop, watch.patterns)
                drive.play(conductor, played)
                watch.at_end()
                log.declare(conductor.outputs())
                self._outputs |= log.digests.keys()
                self._check_outputs(drive, played)
                self._check_jobs(loop, result)
                verdict = Verdict(COMPLETION, True, f"{conductor.steps:,} steps")
            except InvalidError:
                raise
            except Error as error:
                conductor.hear_out()
                second = drive.axis.seconds(drive.start_ns + conductor.elapsed_ns)
                when = f"at {second:.3f} s: " if conductor.steps else ""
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
            has = ", ".join(list(Counter(names[channel.name] for channel in offered))[:20])
            raise Error(f"nothing in the drive matches {', '.join(subscribed)}; it has {has}")
        played = [c for c in offered if c in taken or self._keeps(names[c.name], True)]
        if idle := drive.injector.keep_to(played):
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

    def _check_outputs(self, drive: Drive, played: Sequence[Channel]) -> None:
        """What an earlier build has left in the drive must not pass for this one's answers."""
        unplayed = set(drive.names.values()) - {drive.names[channel.name] for channel in played}
        if self._case.command and not (self._outputs or drive.inputs):
            for name in sorted(unplayed):
                if any(name in assertion.channels for assertion in self._case.assertions):
                    raise Error(f"the algorithm has opened no channel, and {name} is the drive's")

    def _check_jobs(self, loop: Connection, result: Run) -> None:
        latest = {status.job.name: status for status in loop.jobs.list()}
        for status in (latest[job.name] for job in self._case.jobs if job.name in latest):
            note = f"the job {status.job.name}: {status.message}"
            if status.message and note not in result.notes:
                result.notes.append(note)
            if status.state != JOB_STATE_RUNNING:
                raise Error(note)
