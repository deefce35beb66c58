"""Marks that expressions set. A thread evaluates them, which the writer never waits for."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sensorloop.batch import PUBLISH, Batch
from sensorloop.channel import Channel
from sensorloop.errors import DecodeError, Error, InvalidError
from sensorloop.layouts import holds_frames
from sensorloop.messages.dbc import is_dbc, with_dbcs
from sensorloop.query import Expression
from sensorloop.query.live import LiveExpression
from sensorloop.query.operations import truth
from sensorloop.query.stream import Stream
from sensorloop.rec.annotations import MAX_NAME_LENGTH, Attachment, Place
from sensorloop.sender import cost

log = logging.getLogger(__name__)

MAX_TRIGGERS = 32
QUEUE_BYTES = 128 << 20
STEP_BYTES = 4 << 20
# Samples gather for so long, since many take hardly longer to evaluate than one.
TICK_SECONDS = 0.05
MARK_EVERY_SECONDS = 0.1


def expressions_in(texts: Sequence[str]) -> list[Expression]:
    if len(texts) > MAX_TRIGGERS:
        raise InvalidError(f"mark_when has at most {MAX_TRIGGERS} expressions, not {len(texts)}")
    return list(map(Expression, texts))


def check_triggers(texts: Sequence[str], channels: Iterable[Channel]) -> None:
    """Raises for one that does not fit these. A CAN channel may get its DBC later."""
    known = {c.name: c for c in channels if c.schema or not holds_frames(c)}
    for expression in expressions_in(texts):
        if known.keys() >= set(expression.names):
            Stream(expression.tree, {name: known[name] for name in expression.names})


@dataclass
class _Trigger:
    live: LiveExpression
    true: bool = False
    marked_at: float = -math.inf
    problem: Error | None = None

    def note(self, problem: Error | None) -> None:
        """Samples that could not be decoded may have hidden an event, which stays worth knowing."""
        if problem and str(problem) != str(self.problem):
            log.warning("the trigger %.80r: %s", self.live.expression.text, problem)
        if problem or not isinstance(self.problem, DecodeError):
            self.problem = problem and problem.with_traceback(None)


class Triggers:
    """`mark` is called when one becomes true, and `prolong` while one stays so."""

    def __init__(
        self,
        texts: Sequence[str],
        mark: Callable[[str, dict[str, str], Place], None],
        prolong: Callable[[], None],
    ) -> None:
        self._triggers = [_Trigger(LiveExpression(each)) for each in expressions_in(texts)]
        self._names = {name for each in self._triggers for name in each.live.expression.names}
        self._mark, self._prolong = mark, prolong
        self._started_ns = time.time_ns()
        self._lock = threading.Lock()
        self._queue: deque[Batch] = deque()
        self._queued_bytes = self._skipped = 0
        self._dbcs: list[Attachment] = []
        self._channels: set[str] = set()
        self._described: dict[str, tuple[Channel, int, Channel]] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sensorloop-triggers", daemon=True)
        self.failure: Error | None = None
        """Of setting a mark. A trigger's own is a concern, and the recording goes on."""

    def start(self) -> None:
        self._thread.start()

    def attach(self, files: Iterable[Attachment]) -> None:
        self._dbcs = [*self._dbcs, *(file for file in files if is_dbc(file.name))]

    def add(self, batches: Sequence[Batch]) -> None:
        with self._lock:
            for batch in batches:
                self._channels.add(batch.channel.name)
                if batch.channel.name not in self._names or not len(batch.rows):
                    continue
                if self._queued_bytes > QUEUE_BYTES:
                    self._skipped += len(batch.rows)
                else:
                    self._queue.append(batch)
                    self._queued_bytes += cost(batch)

    def concerns(self) -> list[str]:
        found = [f"the triggers are too slow, and skipped {self._skipped} samples"] * bool(
            self._skipped
        )
        for trigger in self._triggers:
            awaited = ", ".join(trigger.live.awaited)
            if problem := trigger.problem or (awaited and f"no sample of {awaited} has come"):
                found.append(f"the trigger {trigger.live.expression.text!r:.80}: {problem}")
        return found

    def close(self) -> None:
        """Returns when all samples have been evaluated."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        closing = False
        try:
            while not closing:
                closing = self._closing.wait(TICK_SECONDS)
                while batches := self._take():
                    old = [batch for batch in batches if self._is_old(batch)]
                    new = [batch for batch in batches if not self._is_old(batch)]
                    for trigger in self._triggers:
                        self._evaluate(trigger, old, new)
                    if self._queued_bytes < STEP_BYTES and not closing:
                        break
        except Error as error:
            self.failure = error

    def _take(self) -> list[Batch]:
        batches, size = [], 0
        with self._lock:
            while self._queue and size < STEP_BYTES:
                batches.append(self._queue.popleft())
                size += cost(batches[-1])
            self._queued_bytes -= size
        return [Batch(self._describe(channel), rows, data) for channel, rows, data in batches]

    def _describe(self, channel: Channel) -> Channel:
        dbcs, known = self._dbcs, self._described.get(channel.name)
        if not known or known[0] is not channel or known[1] != len(dbcs):
            with self._lock:
                names = list(self._channels)
            known = self._described[channel.name] = (
                channel,
                len(dbcs),
                with_dbcs(channel, dbcs, names),
            )
        return known[2]

    def _is_old(self, batch: Batch) -> bool:
        """A latched sample from before the recording holds its value, but is no event."""
        return batch.channel.latched and batch.rows.item(-1, PUBLISH) < self._started_ns

    def _evaluate(self, trigger: _Trigger, old: list[Batch], new: list[Batch]) -> None:
        live, text = trigger.live, trigger.live.expression.text
        try:
            if old:
                live.add(old)
            values = live.add(new)
        except Error as error:
            trigger.note(error)
            return
        if values is None or not len(true := truth(values.values)):
            return
        try:
            live.check_names()
            trigger.note(None)
        except Error as error:
            trigger.note(error)
        rising = np.flatnonzero(true & ~np.append(trigger.true, true[:-1]))
        trigger.true = true[-1]
        if len(rising) and time.monotonic() - trigger.marked_at >= MARK_EVERY_SECONDS:
            trigger.marked_at = time.monotonic()
            place = live.clock, values.times_ns.item(rising[0])
            self._mark(" ".join(text.split())[:MAX_NAME_LENGTH], {"expression": text}, place)
        elif true.any():
            self._prolong()
