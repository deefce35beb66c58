"""MCAP: each payload as it is or in a type that viewers display, and extra topics for them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from sensorloop.batch import ARRIVAL, PUBLISH, SEQUENCE, TIME, Batch, new_rows, place_payloads
from sensorloop.channel import Channel
from sensorloop.encodings import BAYER, PICTURES, VIDEO
from sensorloop.errors import DecodeError
from sensorloop.formats.exporters.mcap_file import McapFile, Messages
from sensorloop.formats.exporters.outflow import UNDECODABLE, Outflow
from sensorloop.formats.topics import FROM_MCAP, METADATA_RECORD, Topic, showing, topic_of
from sensorloop.messages.dbc import PACKED, PLAIN
from sensorloop.sample import Unpacker

if TYPE_CHECKING:
    from sensorloop.display.records import OfRecords
    from sensorloop.display.topic import Display, Shown

_PROFILES = {"ros1": "ros1", "cdr": "ros2"}


def write(outflow: Outflow, path: Path) -> None:
    outflow.avoid_negative_times()
    notes = outflow.recording.notes(FROM_MCAP)
    numbered = {name: had for note in notes for name, had in note.get("numbered", {}).items()}
    plans = {c: _Plan(outflow, c, numbered.get(c.name)) for c in outflow.channels}
    encodings = {"protobuf" if p.displays else p.channel.encoding for p in plans.values()}
    with path.open("wb") as file:
        out = McapFile(file, _PROFILES.get(encodings.pop(), "") if len(encodings) == 1 else "")
        _annotate(outflow, out)
        for plan in plans.values():
            plan.begin(out)

        def steps() -> Iterator[list[Messages]]:
            for group in outflow.groups():
                yield [part for b in group.batches for part in plans[b.channel].messages(b)]
            yield [part for plan in plans.values() for part in plan.finish()]

        out.add(steps())
        out.finish()


def _annotate(outflow: Outflow, out: McapFile) -> None:
    recording = outflow.recording
    for name, media_type, time_ns, content in recording.attachments:
        if media_type == METADATA_RECORD:
            out.metadata(name, json.loads(content))
        else:
            out.attach(name, media_type, max(time_ns, 0), content)
    if recording.tags:
        out.metadata("sensorloop.tags", recording.tags)
    for name, _, time_ns, details in recording.marks:
        fields = {"name": name, "time_ns": str(time_ns), "details": json.dumps(details)}
        out.metadata("sensorloop.mark", fields)


class _Plan:
    """What becomes of one channel."""

    def __init__(self, outflow: Outflow, channel: Channel, numbered: bool | None) -> None:
        """`numbered` is None unless it was an MCAP topic, which by default leaves as it came."""
        self._outflow, self._numbered = outflow, numbered is not False
        # A DBC travels as the attachment that it is.
        explained = channel.schema and channel.schema.encoding in (PLAIN, PACKED)
        self.channel = Channel.of(channel, schema=None) if explained else channel
        self._own: Topic | None = topic_of(self.channel)
        self.displays: list[Display] = []
        self._at_once: list[OfRecords] = []
        self._ids: dict[str, int] = {}
        self._unpacker = Unpacker()
        # Viewers decode ROS's messages themselves, Velodyne's among them.
        usual = numbered is None and channel.encoding not in _PROFILES
        extra = usual if outflow.extra_topics is None else outflow.extra_topics
        if extra and not outflow.lacks_decoder(channel):
            self._choose_displays(channel, True)
        elif channel.encoding in VIDEO or (
            usual and (channel.encoding in PICTURES or channel.dtype is not None)
        ):
            self._choose_displays(channel, False)

    def _choose_displays(self, channel: Channel, extra: bool) -> None:
        from sensorloop.display.displays import Recorded, displays_of
        from sensorloop.display.records import OfRecords
        from sensorloop.display.space import Cloud

        for display in displays_of(channel):
            first = display.topics[0] if display.topics else None
            whole = channel.encoding in PICTURES and channel.plain_format not in BAYER
            if isinstance(display, Recorded):
                # With the definitions, where the recording has only the type's name.
                self._own = topic_of(Channel.of(self.channel, schema=first and first.schema))
            elif first and first.name == channel.name and (whole or isinstance(display, Cloud)):
                self._own = None
                self.displays.append(display)
            elif extra and isinstance(display, OfRecords):
                self._at_once.append(display)
            elif extra:
                self.displays.append(display)

    def begin(self, out: McapFile) -> None:
        self._out = out
        if self._own:
            self._id = out.topic(self._own)

    def messages(self, batch: Batch) -> Iterator[Messages]:
        outflow, shift = self._outflow, self._outflow.shift_of(batch.channel)
        if self._own:
            rows = batch.rows.copy("K")
            rows[:, TIME] += shift
            rows[:, SEQUENCE] *= self._numbered
            rows[:, PUBLISH] = rows[:, PUBLISH].clip(0)
            yield Messages(self._id, rows, batch.data)
        shown = [s for each in self._at_once for s in each.show_all(batch, outflow.times_of(batch))]
        for sample in self._unpacker.samples(batch) if self.displays else ():
            for display in self.displays:
                try:
                    shown += (some := display.show(sample, sample.time_ns + shift))
                except DecodeError:
                    some = []
                    if self._own:
                        outflow.report.skip(batch.channel.name, f"extra messages for {UNDECODABLE}")
                if not some and not self._own and display is self.displays[0]:
                    outflow.skip(batch.channel.name)
        yield from self._columns(shown, batch.rows.item(-1, ARRIVAL))

    def finish(self) -> Iterator[Messages]:
        return self._columns([shown for display in self.displays for shown in display.finish()], 0)

    def _columns(self, shown: list["Shown"], arrival: int) -> Iterator[Messages]:
        by_topic: dict[str, list[Shown]] = {}
        for each in shown:
            by_topic.setdefault(each.topic.name, []).append(each)
        for name, some in by_topic.items():
            if name not in self._ids:
                namesake = name == self.channel.name
                topic = Topic(
                    f"{name}/view" if namesake and self._own else name, *some[0].topic[1:]
                )
                topic = showing(topic, self.channel, namesake and not self._own)
                self._ids[name] = self._out.topic(topic)
            rows = new_rows(len(some))
            rows[:, TIME] = rows[:, PUBLISH] = [max(each.time_ns, 0) for each in some]
            rows[:, ARRIVAL] = arrival
            yield Messages(
                self._ids[name], rows, place_payloads(rows, [each.data for each in some])
            )
