"""The named values of a whole batch, for exports and searches."""

from collections.abc import Collection

from sensorloop.batch import Batch
from sensorloop.messages.decoder import decoder_of
from sensorloop.messages.table import Table

__all__ = ["Table", "tables"]


def tables(batch: Batch, names: Collection[str] | None = None) -> list[Table]:
    """What `Sample.values` gives, as columns: all of them, or those called `names`.

    Structs, CAN signals and ROS messages take no Python for each sample, except for text that
    varies and for lists. A payload that does not fit its schema raises `DecodeError`.
    """
    if not len(batch.rows):
        return []
    wanted = (lambda _: True) if names is None else names.__contains__
    return [table for table in decoder_of(batch.channel).tables(batch, wanted) if table.columns]
