"""Questions about recordings: where an expression is true, and where two of them differ."""

from sensorloop.query.comparison import ChannelDiff, Diff, Divergence, diff
from sensorloop.query.expression import Expression, Term
from sensorloop.query.spans import Event, events
from sensorloop.query.stream import Values

__all__ = [
    "ChannelDiff",
    "Diff",
    "Divergence",
    "Event",
    "Expression",
    "Term",
    "Values",
    "diff",
    "events",
]
