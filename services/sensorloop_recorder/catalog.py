"""Finding recordings by tag, channel and time: this host's in its files, and others' in Redis."""

import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from google.protobuf.message import DecodeError

from sensorloop.channel import as_patterns, matches
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop_recorder.recorder import Recorder
from sensorloop_runtime.mirror import Fields, Mirror, Store, required

# The folder is read this long after a change, by when a new recording has its channels. Otherwise
# it is read at long intervals, for recordings that grow and for files that were copied there.
SETTLE_SECONDS, SURVEY_SECONDS = 1.0, 30.0


class Catalog:
    """Thread-safe. The files are the truth, and Redis has a copy of what they say."""

    def __init__(self, recorder: Recorder, host: str, redis: Store | None) -> None:
        self._recorder, self._host, self._redis = recorder, host, redis
        self._entries: Fields = {}
        self._surveyed_at = -math.inf
        self._rebuilding = threading.Lock()
        self._mirror = redis and Mirror(redis, redis.key("catalog", "recordings"), self._fields)

    def find(self, query: pb.ListRecordingsRequest) -> list[pb.RecordingInfo]:
        """Oldest first."""
        found = self._own()
        if query.all_hosts:
            for entry in required(self._redis).read_all("catalog"):
                with suppress(DecodeError):
                    if (info := pb.RecordingInfo.FromString(entry)).host != self._host:
                        found.append(info)
        return sorted(_chosen(found, query), key=lambda i: (i.start_time_ns, i.host, i.name))

    def rebuild(self) -> int:
        """Reads every recording again, replaces this host's part, and says how many there are."""
        required(self._redis)
        assert self._mirror
        with self._rebuilding:
            self._recorder.library.forget()
            self._surveyed_at = -math.inf
            self._mirror.sync(anew=True)
            return len(self._entries)

    def close(self) -> None:
        if self._mirror:
            self._surveyed_at = -math.inf
            self._mirror.close()

    def _own(self) -> list[pb.RecordingInfo]:
        found = self._recorder.list()
        for info in found:
            info.host = self._host
        return found

    def _fields(self) -> Fields:
        now = time.monotonic()
        unsettled = self._surveyed_at < self._recorder.changed_at + SETTLE_SECONDS
        if unsettled or now - self._surveyed_at > SURVEY_SECONDS:
            self._surveyed_at = now
            self._entries = {i.name: i.SerializeToString(deterministic=True) for i in self._own()}
        return self._entries


def _chosen(
    recordings: Iterable[pb.RecordingInfo], query: pb.ListRecordingsRequest
) -> Iterable[pb.RecordingInfo]:
    patterns = as_patterns(list(query.channels)) if query.channels else []
    since_ns = query.since_ns if query.HasField("since_ns") else -math.inf
    until_ns = query.until_ns if query.HasField("until_ns") else math.inf
    return (
        info
        for info in recordings
        if info.start_time_ns < until_ns
        and (info.active or max(info.end_time_ns, info.start_time_ns) >= since_ns)
        and all(
            tag in info.tags and value in ("", info.tags[tag]) for tag, value in query.tags.items()
        )
        and all(any(matches(name, [p]) for name in info.channel_names) for p in patterns)
    )
