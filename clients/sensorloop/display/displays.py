"""Which displays a channel has."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from sensorloop.channel import Channel
from sensorloop.display.topic import Display, Shown, Topic, as_recorded
from sensorloop.encodings import PICTURES
from sensorloop.errors import InvalidError
from sensorloop.layouts import fix_dtype, point_dtype
from sensorloop.lidar.sweeps import holds_packets
from sensorloop.messages.signals import database_of
from sensorloop.sample import Sample

_OSI_TRUTHS = {"osi3.GroundTruth": "gt", "osi3.SensorView": "sv"}


class Recorded(Display):
    def __init__(self, topic: Topic) -> None:
        self.topics = [topic]

    def show(self, sample: Sample, time_ns: int) -> list[Shown]:
        return [Shown(self.topics[0], time_ns, bytes(sample.payload))]

    def is_bulky(self, sample: Sample) -> bool:
        schema = self.topics[0].schema
        return super().is_bulky(sample) and not (schema and schema.name.endswith("CompressedVideo"))


def displays_of(channel: Channel) -> Iterator[Display]:
    """The channel's own name goes to the first, if that shows its samples as they are."""
    # They import Foxglove's library, whose absence `topic` has explained by now.
    from sensorloop.display import pictures, records, space

    name, schema = channel.name, channel.schema.name if channel.schema else ""
    if topic := as_recorded(channel):
        yield Recorded(topic)
    if channel.encoding in PICTURES:
        yield pictures.picture_display(channel)
        if channel.calibration and channel.calibration.intrinsics:
            yield pictures.Lens(channel)
    elif holds_packets(channel):
        yield space.Sweeps(channel, f"{name}/points")
    elif _fits(point_dtype, channel) and channel.kind not in ("imu", "gnss"):
        yield space.Cloud(name)
    elif channel.dtype is not None:
        yield records.Records(channel, channel.dtype)
    if database := database_of(channel):
        yield records.Signals(channel, database)
    if _fits(fix_dtype, channel) or channel.metadata.get("protocol") in ("ubx", "nmea"):
        yield records.Fixes(channel)
    if channel.encoding == "protobuf" and schema in (*_OSI_TRUTHS, "osi3.SensorData"):
        # Its readers are compiled, and take a while to load.
        from sensorloop.display import osi

        yield (
            osi.Truth(channel, _OSI_TRUTHS[schema])
            if schema in _OSI_TRUTHS
            else osi.Detections(channel)
        )
    elif channel.calibration and (
        channel.calibration.position or channel.calibration.orientation_deg
    ):
        yield space.Mounting(channel)


def _fits(layout: Callable[[Channel], object], channel: Channel) -> bool:
    with suppress(InvalidError):
        return layout(channel) is not None
    return False
