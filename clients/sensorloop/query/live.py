"""An expression over samples in the order in which they arrive."""

from collections.abc import Sequence

from sensorloop.batch import PUBLISH, TIME, Batch
from sensorloop.channel import Channel
from sensorloop.query.expression import Expression
from sensorloop.query.reading import coalesced
from sensorloop.query.stream import Stream, Values


class LiveExpression:
    """As `Expression.over`, except that a channel holds the last value that has come so far."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression
        self._stream: Stream | None = None
        self._channels: dict[str, Channel] = {}
        """Those that the stream knows. It is made anew until they are all."""
        self._early: dict[str, Batch] = {}
        self._offsets: dict[str, int] = {}

    @property
    def clock(self) -> str:
        """The one that it met first, on which its values' times are."""
        return next(iter(self._offsets))

    @property
    def awaited(self) -> list[str]:
        """The channels that have had no sample yet."""
        return [n for n in self.expression.names if n not in self._early | self._channels]

    def add(self, batches: Sequence[Batch]) -> Values | None:
        """Takes batches of any channels. None while there is nothing to evaluate."""
        own = [b for b in batches if b.channel.name in self.expression.names and len(b.rows)]
        for channel, rows, _ in own:
            self._offsets.setdefault(channel.clock, rows.item(0, PUBLISH) - rows.item(0, TIME))
        if own and len(self._channels) < len(self.expression.names):
            earlier = list(self._early.values())
            self._early |= {b.channel.name: b.take(slice(-1, None)) for b in own}
            channels = {name: batch.channel for name, batch in self._early.items()}
            if channels != self._channels:
                self._stream, self._channels = Stream(self.expression.tree, channels), channels
                self._early = self._early if self.awaited else {}
                held = [b for b in earlier if b.channel == channels[b.channel.name]]
                self._evaluate(self._stream, held)
        return self._evaluate(self._stream, own) if self._stream and own else None

    def check_names(self) -> None:
        """Raises for a name that no sample without a schema has had so far."""
        if self._stream:
            self._stream.sightings.check()

    def _evaluate(self, stream: Stream, batches: Sequence[Batch]) -> Values:
        shifts = {clock: at - self._offsets[self.clock] for clock, at in self._offsets.items()}
        return stream.add(
            coalesced((b, b.rows[:, TIME] + shifts[b.channel.clock]) for b in batches)
        )
