"""Recording through the recorder service, without the bus."""

import atexit
import copy
import os
import queue
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from sensorloop.batch import Batch
from sensorloop.bus import wire
from sensorloop.bus.endpoint import Endpoint, rpc_errors
from sensorloop.channel import Channel
from sensorloop.errors import ConflictError, Error, InvalidError, UnavailableError
from sensorloop.payload import as_time
from sensorloop.rec import annotations
from sensorloop.sender import Sender, Sink, cost
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop.v1.recorder_pb2_grpc import RecorderServiceStub

# How far one channel may run ahead of the service.
WINDOW_BYTES = 32 << 20
# While the service has this many requests to answer, small samples gather for the next.
REQUESTS_IN_FLIGHT = 2


class RemoteWriter(Sink):
    """As a `Writer`, into the recorder's data folder. Any thread may call it.

    It does not outlive the service: after an error, `durable` says how much has been kept.
    """

    def __init__(self, endpoint: Endpoint, name: str, settings: pb.RecordJob) -> None:
        super().__init__()
        self.name = name
        self.durable = 0
        """How many of the samples, from the first on, are on the disk."""
        self._changed = threading.Condition(self.lock)
        self._streams: dict[Sender, int] = {}
        self._requests: queue.SimpleQueue[pb.RecordRequest | None] = queue.SimpleQueue()
        # For each request that has no answer yet, the credit that it has taken.
        self._debts: deque[Sequence[tuple[Sender, int]]] = deque()
        self._sent = self._handled = 0
        # Their limits are kept here, since a request that the service refuses ends the call.
        self._tags, self._attached_bytes = dict(settings.tags), 0
        self._error: Error | None = None
        self._closed, self._pid = False, os.getpid()
        self._channel = endpoint.dial("recorder")
        call = RecorderServiceStub(self._channel).Record(iter(self._requests.get, None))
        threading.Thread(target=self._listen, args=[call], daemon=True).start()
        self._ask(pb.RecordRequest(name=name, settings=settings))
        atexit.register(self.close)

    def channel(self, channel: str | Channel, **fields: Any) -> Sender:
        """Adds a channel, at any time, given by its name and the fields of `Channel`."""
        channel = Channel.of(channel, **fields)
        with self.lock:
            if any(s.channel.name == channel.name and not s.error for s in self._streams):
                raise ConflictError(f"{self.name} already has a sender for {channel.name}")
            self._check()
            self.dispatch()
            sender = _RemoteSender(channel, self, WINDOW_BYTES)
            stream = self._streams[sender] = len(self._streams)
            self._send(pb.RecordRequest(channels={stream: channel.to_proto()}))
            return sender

    def mark(self, name: str, host_time_ns: int | None = None, **details: Any) -> None:
        self._ask(pb.RecordRequest(annotations=marked(name, host_time_ns, details)))

    def tag(self, tags: Mapping[str, str | None]) -> None:
        request = pb.RecordRequest(annotations=tagged(tags))
        with self.lock:
            self._tags = annotations.changed_tags(self._tags, tags)
            self._exchange(request)

    def attach(self, name: str, content: bytes, media_type: str = "") -> None:
        request = pb.RecordRequest(annotations=attached(name, content, media_type))
        head = annotations.attachment_body(name, media_type or annotations.ANY_CONTENT, b"")
        with self.lock:
            size = self._attached_bytes + len(head) + memoryview(content).nbytes
            self._attached_bytes = annotations.checked_total(size)
            self._exchange(request)

    def flush(self) -> None:
        """Returns when all that was sent is on the disk."""
        self._ask(pb.RecordRequest(flush=True))

    def close(self) -> None:
        """Returns when the recording is closed and sealed."""
        with self.lock:
            if self._closed or os.getpid() != self._pid:
                return
            self._closed = True
            atexit.unregister(self.close)
            closed = InvalidError(f"the recording {self.name} is closed")
            for sender in self._streams:
                sender.fail(closed)
            self._exchange(pb.RecordRequest(last=True))
            self._error = closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def emit(self, group: list[tuple[Sender, Batch]]) -> None:
        for run in wire.in_messages(list(group), lambda item: cost(item[1])):
            request = pb.RecordRequest()
            for sender, batch in run:
                message = request.batches.add(stream=self._streams[sender])
                wire.fill(message, batch)
                message.payload = bytes(batch.data)
            del group[: len(run)]
            self._send(request, [(sender, cost(batch)) for sender, batch in run])

    def wait_for_credit(self, sender: Sender) -> None:
        self._changed.wait_for(lambda: sender.credit > 0 or sender.error)
        if sender.error:
            raise copy.copy(sender.error)

    def _ask(self, request: pb.RecordRequest) -> None:
        with self.lock:
            self._exchange(request)

    def _exchange(self, request: pb.RecordRequest) -> None:
        self._check()
        self.dispatch()
        self._send(request)
        sent = self._sent
        self._changed.wait_for(lambda: self._handled >= sent or self._error)
        if self._handled < sent:
            self._check()

    def _send(self, request: pb.RecordRequest, debt: Sequence[tuple[Sender, int]] = ()) -> None:
        self._debts.append(debt)
        self._sent += 1
        self.eager = self._sent - self._handled < REQUESTS_IN_FLIGHT
        self._requests.put(request)

    def _check(self) -> None:
        if self._error:
            raise copy.copy(self._error)

    def _listen(self, call: Iterable[pb.RecordResponse]) -> None:
        gone = f"the recorder service has stopped, and the recording {self.name} has ended"
        try:
            with rpc_errors(gone):
                for response in call:
                    with self.lock:
                        self._handle(response)
            raise UnavailableError(gone)
        except Error as error:
            with self.lock:
                self._error = self._error or error
                for sender in self._streams:
                    sender.fail(error)
                self._changed.notify_all()
        self._requests.put(None)
        self._channel.close()

    def _handle(self, response: pb.RecordResponse) -> None:
        self.durable = response.durable_samples
        for _ in range(min(response.handled - self._handled, len(self._debts))):
            for sender, size in self._debts.popleft():
                sender.credit += size * (not sender.error)
        self._handled = response.handled
        self.eager = self._sent - self._handled < REQUESTS_IN_FLIGHT
        if self.eager and self.waiting:
            self.dispatch()
        self._changed.notify_all()


class _RemoteSender(Sender):
    _sink: RemoteWriter

    def wait_for_credit(self) -> None:
        self._sink.wait_for_credit(self)


def marked(name: str, host_time_ns: int | None, details: Mapping[str, Any]) -> pb.Annotations:
    annotations.mark_body(name, details, None)
    at = None if host_time_ns is None else as_time("host_time_ns", host_time_ns)
    text = annotations.to_json(details).decode()
    return pb.Annotations(marks=[pb.Mark(name=name, host_time_ns=at, details_json=text)])


def tagged(tags: Mapping[str, str | None]) -> pb.Annotations:
    kept = annotations.changed_tags({}, tags)
    removed = [annotations.checked_text("a tag's name", name) for name in tags if name not in kept]
    return pb.Annotations(tags=kept, removed_tags=removed)


def attached(name: str, content: bytes, media_type: str) -> pb.Annotations:
    annotations.attachment_body(name, media_type or annotations.ANY_CONTENT, content)
    file = pb.Attachment(name=name, media_type=media_type, content=bytes(content))
    return pb.Annotations(attachments=[file])
