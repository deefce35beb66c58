"""One replay as its user sees it: what it plays, the controls, the status and the report."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sensorloop.bus.lateness import Lateness
from sensorloop.channel import REPLAY_PREFIX, Channel, as_patterns, matches
from sensorloop.errors import ConflictError, InvalidError, NotFoundError, UnavailableError
from sensorloop.v1 import replay_pb2 as pb
from sensorloop_replay import report, selection
from sensorloop_replay.bookmarks import Bookmarks
from sensorloop_replay.clock import ReplayClock, checked_rate
from sensorloop_replay.faults.effect import Files
from sensorloop_replay.faults.injector import Injector
from sensorloop_replay.lineup import Lineup, checked_timestamps
from sensorloop_replay.output import Output
from sensorloop_replay.player import LEAD_NS, Player
from sensorloop_replay.progress import Place, Progress
from sensorloop_replay.score import Score, clock_channel
from sensorloop_replay.timeline import Timeline, after
from sensorloop_replay.triggers import Triggers
from sensorloop_runtime.job_context import JobContext


class Replay:
    """Any thread may steer it. It stands still until its job has called `begin`."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._bookmarks, self._losses_are_out = Bookmarks(context), False
        self._job = job = context.job.replay
        self.waiting = ""
        """What its job waits for before it begins."""
        self._timestamps = checked_timestamps(job.timestamps)
        if job.lockstep and self._timestamps == "now":
            raise InvalidError("timestamps that are moved to now cannot be repeated in lockstep")
        rate = job.rate if job.HasField("rate") else math.inf if job.lockstep else 1.0
        self._clock = ReplayClock(rate, 0 if job.lockstep else LEAD_NS)
        self._recording = selection.opened(
            context.data_folder, context.whole_recording(job.recording)
        )
        try:
            self._assemble()
        except BaseException:
            self._recording.close()
            raise

    def _assemble(self) -> None:
        context, job = self._context, self._job
        self._seals = [h.seal.hex() if any(h.seal) else "" for h in self._recording.headers]
        self._channels = selection.descriptions(self._recording, job)
        self._names = selection.published_names(job, self._recording.channels)
        self._prefix = selection.prefix_of(job)
        self._timeline = Timeline(self._recording, self._channels, job)
        files = Files(context.data_folder, self._recording)
        self._injector = Injector(self._timeline, self._channels, self._names, job.seed, files)
        self._adding = threading.Lock()
        self._ticks = clock_channel(job, self._timeline)
        self._paused, self._begun = job.paused, False
        self._left_out: list[str] = []
        self._received: dict[str, Lateness] = {}
        self._lineup = Lineup(self._timeline, self._injector, self._clock, self._timestamps)
        if job.HasField("progress"):
            saved = job.progress
            places = {clock: Place(p.time_ns, p.ties) for clock, p in saved.places.items()}
            self._clock.go_on_from(saved.elapsed_ns, saved.scaled_ns)
            self._lineup.go_on_from(saved.lap, saved.position_ns, places)
        for fault in job.faults:
            self._injector.add(self._injector.prepare(fault, self._lineup.position_ns))
        self._triggers = Triggers(job.triggers, self._timeline)
        self.output = Output(
            context, self._published, self._triggers, self._bookmarks, self.checkpoint
        )
        self.player = Player(self._clock, self._lineup, self.output, job.lockstep)

    def open(self) -> None:
        """Takes its channels on the bus."""
        subscribers = self._context.loop.channels().subscribers
        self._left_out = selection.derived_afresh(map(self._published, self._channels), subscribers)
        self._channels = [c for c in self._channels if self._names[c.name] not in self._left_out]
        if idle := self._injector.keep_to(self._channels):
            raise InvalidError(
                f"the fault {idle.type} would have no effect: a running job derives "
                f"{idle.channel} afresh, so put it on that job's input"
            )
        own = [*self._triggers.channels.values(), *filter(None, [self._ticks])]
        recorded = {channel.name for channel in self._channels}
        taken = Counter([*map(self._names.__getitem__, recorded), *(c.name for c in own)])
        clashes = [name for name, count in taken.items() if count > 1]
        if clashes := clashes + [channel.name for channel in own if channel.name in recorded]:
            raise ConflictError(f"two of the replay's channels are called {clashes[0]}")
        self.output.open([*map(self._injector.described, self._channels), *own])

    def begin(self) -> None:
        job, lineup = self._job, self._lineup
        laps = job.laps or (None if job.loop else 1)
        score = Score(self._timeline, self._channels, self._triggers.cues, self._ticks, laps)
        with self.player.changed:
            lineup.begin(score)
            self._clock.lead_ns += 0 if job.lockstep else lineup.work_ns
            self._begun = True
            if not self._paused:
                self._clock.resume()

    def end(self) -> None:
        """After the player has returned: passes on the last losses, and hears the subscribers."""
        with self.player.changed:
            losses, self._losses_are_out = self._lineup.backlog.losses(), True
        for name in {c.name for c in self._channels} if self.player.finished else ():
            losses[name] += self._timeline.trailing_gap(name)
        self.output.skip(losses)
        self._triggers.close()
        self._hear_subscribers(wait=self.player.finished)

    def close(self) -> None:
        """Lets go of the recording too, whose space is not freed while it is mapped."""
        self.player.stop()
        with self.player.changed:
            self._bookmarks.close()
            self._lineup.close()
            self._recording.close()
        self._triggers.close()
        self.output.close()

    def control(self, request: pb.ControlReplayRequest) -> pb.ReplayStatus:
        """Checks all of the request before it changes anything."""
        stepping = request.HasField("step")
        counting = self._recorded_names(request.step.channel) if request.step.channel else None
        if request.HasField("rate"):
            checked_rate(request.rate)
        with self.player.changed:
            self._check_running()
            target_ns = self._target(request)
            if stepping or request.HasField("paused"):
                self._paused = stepping or request.paused
                if not stepping:
                    self.player.cancel_steps()
                if self._paused:
                    self._clock.pause()
                elif self._begun:
                    self._clock.resume()
            if request.HasField("rate"):
                self._clock.set_rate(request.rate)
            if target_ns is not None:
                self._lineup.seek(target_ns)
            self.player.changed.notify_all()
            if stepping:
                self.player.step(request.step.count or 1, counting)
        if self._paused:
            self.player.play_out()
        return self.status()

    def add_fault(self, fault: pb.Fault) -> pb.Fault:
        with self._adding:
            # Preparing may read files, and must not hold the player up.
            injection = self._injector.prepare(fault, self._lineup.position_ns)
            with self.player.changed:
                self._check_running()
                injection.added_ns = self._lineup.position_ns
                self._injector.add(injection)
        return injection.fault

    def remove_fault(self, number: int | None) -> pb.ReplayStatus:
        with self.player.changed:
            self._injector.remove(number, self._lineup.position_ns)
        return self.status()

    def checkpoint(self) -> None:
        """Notes where a restart goes on: after all that has been taken, whether sent or not."""

        def unsent() -> dict[str, int]:
            counts = {} if self._losses_are_out else self._lineup.backlog.unsent()
            return {self._names.get(name, name): count for name, count in counts.items()}

        with self.player.changed:
            self._bookmarks.save(lambda: self.resumable(self._lineup.progress), unsent)

    def resumable(self, progress: Callable[[], Progress] | None = None) -> pb.ReplayJob:
        """The job as it is to go on after a restart; by default, with the first unsent sample."""
        job = pb.ReplayJob()
        job.CopyFrom(self._job)
        with self.player.changed:
            job.rate, job.paused = self._clock.rate, self._paused
            del job.faults[:]
            job.faults.extend(self._injector.in_force())
            if self._begun or self._lineup.has_moved:
                saved = job.progress
                saved.lap, saved.position_ns, saved.elapsed_ns, places = (
                    progress or self.player.progress
                )()
                saved.scaled_ns = self._clock.scaled(np.array([saved.elapsed_ns])).item()
                for clock, place in places.items():
                    saved.places[clock].time_ns, saved.places[clock].ties = place
        return job

    def status(self) -> pb.ReplayStatus:
        timeline, position_ns = self._timeline, self._lineup.position_ns
        return pb.ReplayStatus(
            name=self._context.job.name,
            recording=self._job.recording,
            paused=self._paused,
            rate=self._clock.rate,
            position_ns=position_ns,
            position_s=timeline.seconds(position_ns),
            start_s=timeline.seconds(timeline.start_ns),
            end_s=timeline.seconds(timeline.end_ns),
            lap=self._lineup.lap,
            faults=self._injector.in_force(),
            message=self.message(),
        )

    def message(self) -> str:
        notes = [self.waiting, *list(self._triggers.failures.values())]
        if self.output.awaited:
            notes.append(f"waiting in lockstep for {self.output.awaited}")
        if self._left_out:
            notes.append(f"left out, since a job derives them afresh: {', '.join(self._left_out)}")
        if self._lineup.skipped_ns:
            notes.append(f"skipped {self._lineup.skipped_ns / 1e9:.0f} s without samples")
        if self._slowed_s:
            notes.append(f"could not keep the rate, and took {self._slowed_s:.1f} s longer")
        return "; ".join(filter(None, notes))

    def report(self, failure: str = "") -> pb.ReplayReport:
        self._hear_subscribers(wait=False)
        outputs = self._context.outputs.copy()
        counts = {name: outputs[name].samples for name in self.output.names}
        external = self._triggers.lateness.copy()
        result = pb.ReplayReport(
            name=self._context.job.name,
            recording=self._job.recording,
            seals=self._seals,
            seed=self._job.seed,
            lockstep=self._job.lockstep,
            faults=self._injector.history(),
            tolerance_us=report.tolerance_ns(self._channels) / 1e3,
            slowed_s=self._slowed_s,
            skipped_s=self._lineup.skipped_ns / 1e9,
            triggers=self._triggers.fired + sum(counts.get(n, 0) for n in self._triggers.channels),
            failures=filter(None, [failure, *list(self._triggers.failures.values())]),
        )
        counts |= {place: lateness.samples for place, lateness in external.items()}
        report.judge(result, counts, self.output.lateness | external, self._received)
        return result

    @property
    def _slowed_s(self) -> float:
        return 0 if self._job.lockstep else self._clock.slowed_ns / 1e9

    def _check_running(self) -> None:
        if self.player.stopping:
            raise NotFoundError(f"the replay {self._context.job.name} has ended")

    def _hear_subscribers(self, wait: bool) -> None:
        with suppress(UnavailableError):
            self._received |= report.measured(self._context.loop, self.output.lateness.copy(), wait)

    def _published(self, channel: Channel) -> Channel:
        own = channel is self._ticks or channel is self._triggers.channels.get(channel.name)
        named = selection.as_published(
            self._recording.described(channel), {} if own else self._names
        )
        if self._prefix and not own:
            named = replace(named, metadata={**named.metadata, REPLAY_PREFIX: self._prefix})
        return replace(named, clock="internal") if self._timestamps == "now" else named

    def _recorded_names(self, pattern: str) -> set[str]:
        patterns = as_patterns([pattern])
        names = {c.name: self._names[c.name] for c in self._channels}
        names |= {name: name for name in [*self._triggers.channels, self._job.clock_channel]}
        if found := {name for name, new in names.items() if new and matches(new, patterns)}:
            return found
        raise NotFoundError(f"the replay has no channel that matches {pattern}")

    def _target(self, request: pb.ControlReplayRequest) -> int | None:
        timeline = self._timeline
        first_ns, last_ns = timeline.start_ns, min(timeline.last_ns, timeline.end_ns - 1)
        if request.HasField("by_s"):
            target_ns = after(self._lineup.position_ns, request.by_s, "by_s")
            return min(max(target_ns, first_ns), last_ns)
        marked = timeline.marks(request.to_mark)[0][0] if request.HasField("to_mark") else None
        target = timeline.moment(request, "to") if marked is None else marked
        if target is None:
            return None
        # A chosen channel can begin later than the recording.
        lowest_ns = min(timeline.zero_ns, first_ns) if timeline.from_beginning else first_ns
        if not lowest_ns <= target <= timeline.end_ns:
            raise InvalidError(
                f"cannot seek to {timeline.seconds(target):g} s: the replay goes from "
                f"{timeline.seconds(lowest_ns):g} to {timeline.seconds(timeline.end_ns):g} s"
            )
        return max(target, first_ns)
