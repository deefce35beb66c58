"""Samples to viewers, through foxglove-sdk. Nothing is converted that nobody looks at."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sensorloop.channel import Channel
from sensorloop.display.displays import displays_of
from sensorloop.display.topic import Display, Shown, viewable
from sensorloop.errors import Error
from sensorloop.sample import Sample
from sensorloop_cli.view.gate import Gate, hidden_host

# After the displays, which name the extra if it is missing.
import foxglove  # isort: skip
from foxglove.websocket import Capability, ServerListener, StatusLevel  # isort: skip

# For each viewer; beyond it the library drops the oldest. Bulky messages stop long before.
BACKLOG_MESSAGES = 8192
TICK_NS = 10_000_000


@dataclass
class _Part:
    display: Display
    outlets: dict[str, foxglove.Channel]
    failed: bool = False

    def send(self, messages: list[Shown]) -> None:
        for topic, time_ns, data in messages:
            self.outlets[topic.name].log(data, log_time=viewable(time_ns))


@dataclass
class _Act:
    channel: Channel
    parts: list[_Part] = field(default_factory=list)
    latched: tuple[Sample, int] | None = None


class Stage(ServerListener):
    """For one thread, except for the library's calls."""

    def __init__(self, gate: Gate, note: Callable[[str], None]) -> None:
        self.watched = threading.Event()
        """Set whenever a viewer subscribes."""
        self.control: Callable[[Any], Any] = lambda _: None
        """Answers a viewer's request to play, pause or seek."""
        self._gate, self._note, self._context = gate, note, foxglove.Context()
        self._acts: dict[str, _Act] = {}
        self._subscribed: deque[str] = deque()
        self._ticked_ns = -TICK_NS

    def open(self, name: str, span: tuple[int, int] | None = None) -> None:
        """With a `span` of time, viewers offer to pause and seek."""
        self.server = foxglove.start_server(
            name=name,
            host=(host := hidden_host()),
            port=0,
            capabilities=[Capability.Time],
            server_listener=self,
            context=self._context,
            playback_time_range=span and (viewable(span[0]), viewable(span[1])),
            message_backlog_size=BACKLOG_MESSAGES,
        )
        self._gate.open_to(host, self.server.port)

    def close(self) -> None:
        self._gate.shutdown()
        self.server.stop()

    def announce(self, channel: Channel) -> _Act:
        """Offers its topics. A publisher that comes back with the same description keeps them."""
        act = self._acts.get(channel.name)
        if act and (act.channel is channel or act.channel == channel):
            act.channel = channel
            return act
        for part in act.parts if act else ():
            for outlet in part.outlets.values():
                outlet.close()
        act = self._acts[channel.name] = _Act(channel)
        try:
            for display in displays_of(channel):
                outlets = {topic.name: self._outlet(*topic) for topic in display.topics}
                act.parts.append(_Part(display, outlets))
        except Error as error:
            self._warn(f"{channel.name} is not shown in full: {error}")
        return act

    def show(self, sample: Sample, time_ns: int, late: bool = False) -> None:
        """What is bulky is left out if it is `late`, or while a viewer is behind."""
        act = self.announce(sample.info)
        if sample.info.latched:
            act.latched = sample._replace(payload=memoryview(bytes(sample.payload))), time_ns
        pressed = not act.latched and (late or self._gate.behind)
        for part in act.parts:
            shed = pressed and part.display.is_bulky(sample)
            self._play(part, sample, time_ns, wanted=not shed)

    def tick(self, time_ns: int) -> None:
        """Tells viewers the time."""
        if not 0 <= time_ns - self._ticked_ns < TICK_NS:
            self._ticked_ns = time_ns
            self.server.broadcast_time(viewable(time_ns))

    def greet(self) -> None:
        """Gives those who have just subscribed what is latched."""
        while self._subscribed:
            topic, self._ticked_ns = self._subscribed.popleft(), -TICK_NS
            for act in self._acts.values():
                for part in act.parts:
                    if act.latched and topic in part.outlets:
                        part.display.finish()
                        self._play(part, *act.latched, wanted=True)

    def finish(self) -> None:
        """Shows what displays still hold, such as a lidar's last turn."""
        for act in self._acts.values():
            for part in act.parts:
                part.send(part.display.finish())

    def interrupt(self) -> None:
        """For when the next samples do not follow the last."""
        for act in self._acts.values():
            for part in act.parts:
                part.display.finish()

    def on_subscribe(self, client: Any, channel: Any) -> None:
        self._subscribed.append(channel.topic)
        self.watched.set()

    def on_playback_control_request(self, playback_control_request: Any) -> Any:
        return self.control(playback_control_request)

    def _play(self, part: _Part, sample: Sample, time_ns: int, wanted: bool) -> None:
        try:
            if not (wanted and any(outlet.has_sinks() for outlet in part.outlets.values())):
                part.display.pass_over(sample)
                return
            part.send(part.display.show(sample, time_ns))
        except Error as error:
            if not part.failed:
                self._warn(f"a sample is not shown: {error}")
            part.failed = True

    def _outlet(self, name: str, encoding: str, schema: Any) -> foxglove.Channel:
        defined = schema and schema.data and foxglove.Schema(**schema._asdict())
        # The library advertises a topic a moment before it takes subscriptions to it.
        with self._gate.requests_wait:
            return foxglove.Channel(
                name, schema=defined or None, message_encoding=encoding, context=self._context
            )

    def _warn(self, text: str) -> None:
        self._note(text)
        self.server.publish_status(text, StatusLevel.Warning)
