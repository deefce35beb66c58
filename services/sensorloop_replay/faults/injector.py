"""A replay's faults: which there are, where each strikes, and in what order."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module

import numpy as np

from sensorloop.batch import FLAGS, Batch, Ints
from sensorloop.channel import Channel, as_patterns, matches
from sensorloop.encodings import VIDEO
from sensorloop.errors import ConflictError, Error, InvalidError, LimitError, NotFoundError
from sensorloop.lidar.sweeps import holds_packets
from sensorloop.messages.native import wraps
from sensorloop.v1.replay_pb2 import Fault, ReplayReport
from sensorloop_replay.cues import ELAPSED, POSITION, RANK, Cues
from sensorloop_replay.faults.effect import (
    INJECTED,
    RECORDED,
    Effect,
    Files,
    Strike,
    keys_of,
    number,
    scrambled,
    uniform,
)
from sensorloop_replay.faults.wrapped import Wrapped
from sensorloop_replay.timeline import Axis, after

# The module of each is loaded when it is first used; some take a good part of a second.
TYPES = {
    "delay": "link.Delay",
    "jitter": "link.Jitter",
    "clock_offset": "link.ClockOffset",
    "clock_drift": "link.ClockDrift",
    "drop": "link.Drop",
    "outage": "link.Drop",
    "freeze": "link.Freeze",
    "duplicate": "link.Duplicate",
    "reorder": "link.Reorder",
    "bit_flip": "link.BitFlip",
    "z_zero": "lidar.ZZero",
    "insert_points": "lidar.InsertPoints",
    "blackout": "camera.Blackout",
    "noise": "camera.Noise",
    "can_signal": "can.CanSignal",
    "remove_object": "osi.RemoveObject",
    "add_object": "osi.AddObject",
    "imu_noise": "imu.ImuNoise",
}
VIDEO_TYPES = {"freeze": "video.Freeze", "blackout": "video.Blackout", "noise": "video.Noise"}
PACKET_TYPES = {"z_zero": "packets.ZZero", "insert_points": "packets.InsertPoints"}
CONTENT_TYPES = ("z_zero", "insert_points", "blackout", "noise", "imu_noise")
"""Those that go for what is inside a ROS message."""
COMMON_FIELDS = frozenset(
    f.name for f in Fault.DESCRIPTOR.fields if f.number <= Fault.PROBABILITY_FIELD_NUMBER
)
# At a time, and in the whole of a run.
MAX_FAULTS, MAX_HISTORY = 256, 10_000
MAX_GIVEN_ID = 10**9


@dataclass(eq=False)
class Injection:
    fault: Fault
    """With its id and its seed, and its window as times."""
    probability: float
    effects: dict[Channel, Effect] = field(default_factory=dict)
    added_ns: int | None = None
    removed_ns: int | None = None
    struck: int = 0
    """By the effects that it has let go of."""


class Injector:
    """`prepare` and the two lists are for any thread; the rest needs the player's lock."""

    def __init__(
        self,
        timeline: Axis,
        channels: Sequence[Channel],
        names: Mapping[str, str],
        seed: int,
        files: Files,
    ) -> None:
        """`names` has each recorded channel's name on the bus."""
        self._timeline, self._channels, self._names = timeline, channels, names
        self._seed, self._files = seed, files
        self._all: dict[int, Injection] = {}
        self._working: list[Injection] = []
        # By channel: when its last sample is played. The next one does not overtake it.
        self._floors: dict[str, int] = {}

    @property
    def active(self) -> bool:
        return bool(self._working)

    @property
    def work_ns(self) -> int:
        return max((e.work_ns for i in self._working for e in i.effects.values()), default=0)

    def keep_to(self, channels: Sequence[Channel]) -> Fault | None:
        """The other channels are not replayed after all. Gives a fault that is left with none."""
        self._channels = channels
        return next((i.fault for i in self._working if i.effects.keys().isdisjoint(channels)), None)

    def prepare(self, given: Fault, position_ns: int) -> Injection:
        """Raises unless the fault fits all of its channels."""
        fault = Fault()
        fault.CopyFrom(given)
        fault.type = fault.type.strip().lower().replace("-", "_")
        if fault.type not in TYPES:
            known = ", ".join(TYPES)
            raise InvalidError(f"there is no type of fault {given.type!r:.60}; there are {known}")
        effect = _effect(TYPES[fault.type])
        try:
            if odd := {f.name for f, _ in fault.ListFields()} - COMMON_FIELDS - {*effect.takes}:
                own = f"; its own are {', '.join(effect.takes)}" if effect.takes else ""
                raise InvalidError(f"it has no field {min(odd)}{own}")
            self._fix_window(fault, position_ns)
            injection = Injection(fault, number(fault, "probability", 0, 1, 1))
            if fault.id > MAX_GIVEN_ID:
                raise InvalidError(f"id is at most {MAX_GIVEN_ID:,}, not {fault.id}")
            # A fault that is refused takes no id, or it would change the next one's seed.
            fault.id = fault.id or max(self._all, default=0) + 1
            if not fault.HasField("seed"):
                fault.seed = _hashed(self._seed, fault.id) >> 32
            for channel in self._matching(fault.channel):
                fitted = injection.effects[channel] = self._fitted(effect, fault, channel)
                if fitted.becomes:
                    # For when an earlier fault has changed the description already.
                    injection.effects[fitted.becomes] = effect(fault, fitted.becomes, self._files)
        except Error as error:
            raise type(error)(f"the fault {fault.type}: {error}") from None
        return injection

    def add(self, injection: Injection) -> None:
        if injection.fault.id in self._all:
            raise ConflictError(f"the replay has had a fault {injection.fault.id} already")
        if len(self.in_force()) >= MAX_FAULTS or len(self._all) >= MAX_HISTORY:
            raise LimitError(
                f"a replay takes {MAX_FAULTS} faults at once, and {MAX_HISTORY} in all"
            )
        self._all = self._all | {injection.fault.id: injection}
        self._working.append(injection)
        self._working.sort(key=lambda i: any(effect.becomes for effect in i.effects.values()))

    def remove(self, number: int | None, position_ns: int) -> None:
        """One fault, or all."""
        found = [i for i in self._working if i.removed_ns is None and number in (None, i.fault.id)]
        if not found and number is not None:
            raise NotFoundError(f"the replay has no fault {number}")
        for injection in found:
            injection.removed_ns = position_ns

    def described(self, channel: Channel) -> Channel:
        """What the faults in force make of a recorded channel's description."""
        effects = (injection.effects.get(channel) for injection in self._working)
        return next((effect.becomes for effect in effects if effect and effect.becomes), channel)

    def in_force(self) -> list[Fault]:
        return [i.fault for i in self._all.values() if i.removed_ns is None]

    def history(self) -> list[ReplayReport.Injection]:
        def seconds(position_ns: int | None) -> float | None:
            return None if position_ns is None else self._timeline.seconds(position_ns)

        return [
            ReplayReport.Injection(
                fault=injection.fault,
                samples=injection.struck + sum(e.struck for e in injection.effects.values()),
                added_s=seconds(injection.added_ns),
                removed_s=seconds(injection.removed_ns),
            )
            for injection in self._all.values()
        ]

    def apply(self, cues: Cues, recorded_ns: Ints) -> list[Cues]:
        """The cues of the channels without a fault, and what becomes of the others."""
        names = {c.name for i in self._working for c in i.effects} | self._floors.keys()
        faulty = cues.on([channel.name in names for channel, _ in cues.sources])
        chosen = cues[faulty]
        chosen.rows = np.column_stack([chosen.rows, recorded_ns[faulty]])
        batches = chosen.batches()
        for injection in self._working:
            batches = [after for batch in batches for after in self._strike(injection, batch)]
        self._retire()
        return [cues[~faulty], self._in_order(batches)]

    def finish(self, elapsed_ns: int, rank: int) -> Cues:
        """What faults still hold follows the last cue, which has that time and rank."""
        batches: list[Batch] = []
        for injection in self._working:
            batches = [after for batch in batches for after in self._strike(injection, batch)]
            for effect in injection.effects.values():
                for batch in effect.flush():
                    effect.mark(batch.rows, batch.rows[:, RANK] < rank)
                    batch.rows[:, ELAPSED] = np.maximum(batch.rows[:, ELAPSED], elapsed_ns)
                    batch.rows[:, RANK] = rank + 1
                    batches.append(batch)
        return self._in_order(batches)

    def flush(self) -> Cues:
        """Gives up the samples that faults still hold."""
        effects = [effect for i in self._working for effect in i.effects.values()]
        return self._in_order([batch for effect in effects for batch in effect.flush()])

    def reset(self) -> None:
        self.flush()
        self._floors.clear()

    def losses(self) -> Counter[str]:
        lost: Counter[str] = Counter()
        for injection in self._working:
            for channel, effect in injection.effects.items():
                lost[channel.name] += effect.lost
        return lost

    def _fitted(self, usual: type[Effect], fault: Fault, channel: Channel) -> Effect:
        if channel.encoding in VIDEO and fault.type in VIDEO_TYPES:
            usual = _effect(VIDEO_TYPES[fault.type])
        elif fault.type in PACKET_TYPES and holds_packets(channel):
            usual = _effect(PACKET_TYPES[fault.type])
        elif fault.type in CONTENT_TYPES and wraps(channel):
            return Wrapped(usual, fault, channel, self._files)
        return usual(fault, channel, self._files)

    def _strike(self, injection: Injection, batch: Batch) -> list[Batch]:
        if not (effect := injection.effects.get(batch.channel)):
            return [batch]
        fault, positions = injection.fault, batch.rows[:, POSITION]
        keys = keys_of(_hashed(fault.seed, batch.channel.name), batch.rows)
        hit = uniform(keys) < (injection.probability if injection.removed_ns is None else 0)
        if fault.HasField("start_ns"):
            hit &= positions >= fault.start_ns
        if fault.HasField("end_ns"):
            hit &= positions < fault.end_ns
        began_ns = fault.start_ns if fault.HasField("start_ns") else self._timeline.zero_ns
        if effect.on_own_clock:
            positions = batch.rows[:, RECORDED] + self._timeline.shifts.get(batch.channel.clock, 0)
        return effect.apply(batch, Strike(hit, scrambled(keys), (positions - began_ns) / 1e9))

    def _in_order(self, batches: list[Batch]) -> Cues:
        for channel, rows, _ in batches:
            floor_ns = self._floors.get(channel.name, 0)
            ordered = np.maximum.accumulate(np.maximum(rows[:, ELAPSED], floor_ns))
            rows[ordered > rows[:, ELAPSED], FLAGS] |= INJECTED
            rows[:, ELAPSED], self._floors[channel.name] = ordered, ordered.item(-1)
        return Cues.of([batch._replace(rows=batch.rows[:, :RECORDED]) for batch in batches])

    def _retire(self) -> None:
        for injection in list(self._working):
            effects = injection.effects.values()
            if injection.removed_ns is not None and not any(effect.owes for effect in effects):
                injection.effects, injection.struck = {}, sum(effect.struck for effect in effects)
                self._working.remove(injection)

    def _matching(self, pattern: str) -> list[Channel]:
        if not pattern:
            raise InvalidError("it needs channel")
        patterns = as_patterns([pattern])
        for name_of in lambda name: self._names[name], lambda name: name:
            if found := [c for c in self._channels if matches(name_of(c.name), patterns)]:
                return found
        names = ", ".join(sorted({self._names[channel.name] for channel in self._channels})[:20])
        raise NotFoundError(f"the replay has no channel that matches {pattern}; it has {names}")

    def _fix_window(self, fault: Fault, position_ns: int) -> None:
        timeline = self._timeline
        start_ns = timeline.moment(fault, "start")
        end_ns = timeline.moment(fault, "end")
        # These count from their start: a body is placed, and a clock is right, when it is added.
        moving = fault.velocity or fault.drift_ppm
        if start_ns is None and (moving or fault.HasField("duration_s")):
            start_ns = position_ns
        if start_ns is not None:
            fault.start_ns = start_ns
        if fault.HasField("duration_s"):
            end_ns = after(fault.start_ns, fault.duration_s, "duration_s")
        if end_ns is not None:
            fault.end_ns = end_ns
        first_ns = timeline.zero_ns if start_ns is None else start_ns
        if first_ns > timeline.last_ns or (end_ns is not None and end_ns <= first_ns):
            raise InvalidError(
                f"its window from {timeline.seconds(first_ns):g} s holds nothing: it has to end "
                f"later, and begin by the last sample at {timeline.seconds(timeline.last_ns):g} s"
            )


def _effect(path: str) -> type[Effect]:
    module, name = path.split(".")
    found: type[Effect] = getattr(import_module(f"{__package__}.{module}"), name)
    return found


def _hashed(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest())
