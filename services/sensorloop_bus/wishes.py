"""Which streams a subscriber gets, and what it has missed of one from another host."""

import hashlib
import re
from typing import NamedTuple

from sensorloop.channel import Channel, matches
from sensorloop.v1 import bus_pb2 as pb
from sensorloop_bus.stream import Stream

Start = pb.SubscribeRequest.Start

# Pictures are encoded for other hosts by a job link-HASH, as NAME/@link-HASH.
LINK_JOB = re.compile("link-[0-9a-f]{16}")
_DEEP_PROFILES = ("depth", "infrared")
_DEEP, _SHALLOW = ("mono16", "mono32f"), ("bgr8", "rgb8", "bgra8", "nv12", "mono8")


def link_job(start: Start) -> str:
    """Subscribers that ask for the same share one."""
    asked = Start(patterns=sorted(start.patterns), encode=start.encode)
    return f"link-{hashlib.sha256(asked.SerializeToString(deterministic=True)).hexdigest()[:16]}"


def is_for_link(name: str) -> bool:
    return "/@link-" in name and bool(LINK_JOB.fullmatch(name.rpartition("/@")[2]))


def plain_name(name: str) -> str:
    """The one that subscribers know the channel by."""
    return name.rpartition("/@")[0] if is_for_link(name) else name


def encodes(start: Start, channel: Channel) -> bool:
    deep = start.encode.profile.strip().lower() in _DEEP_PROFILES
    return start.HasField("encode") and channel.encoding in (_DEEP if deep else _SHALLOW)


def wants(start: Start, stream: Stream, across: bool) -> bool:
    """`across` says that the two are on different hosts."""
    name = stream.channel.name
    if (start.job and start.job == stream.opening.job) or (across and start.local):
        return False
    if is_for_link(name):
        return across and start.HasField("encode") and name.endswith(link_job(start))
    return matches(name, start.patterns) and not (across and encodes(start, stream.channel))


class Absence(NamedTuple):
    """What is known of another host's stream when it begins to flow. Times are monotonic."""

    first: int
    """The counter at which its publisher began."""
    opened_ns: int
    closed_ns: float
    """Infinite while its publisher is there."""
    seen: tuple[int, int] | None
    """If it has flowed before: the counter at which, and the time when, its link broke."""

    def owed_from(self, joined_ns: int, counter: int) -> int | None:
        """Where a subscriber would have gone on, had the link been there; None if nobody knows."""
        if self.seen and joined_ns < self.seen[1]:
            return min(self.seen[0], counter)
        if joined_ns < self.opened_ns or counter == self.first:
            return min(self.first, counter)
        return counter if joined_ns > self.closed_ns else None


# For a stream that has been held back while another had its name.
HELD_BACK = Absence(-1, 0, float("inf"), None)
