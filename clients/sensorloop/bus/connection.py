"""A program's connection to the bus."""

import atexit
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from sensorloop.batch import Batch
from sensorloop.bus.access import Access
from sensorloop.bus.endpoint import CALL_SECONDS, Endpoint
from sensorloop.bus.hosts import way_to
from sensorloop.bus.images import Images, encode_settings
from sensorloop.bus.jobs import Jobs
from sensorloop.bus.joining import Join
from sensorloop.bus.monitor import Monitor
from sensorloop.bus.outbox import Outbox
from sensorloop.bus.publisher import Publisher
from sensorloop.bus.receiver import Receiver
from sensorloop.bus.replays import Replays
from sensorloop.bus.sensing import sense
from sensorloop.bus.spread import Recordings
from sensorloop.bus.subscription import LatestSubscription, Subscription
from sensorloop.bus.wire import DEFAULT_QUEUE_BYTES, MAX_QUEUE_BYTES, Position
from sensorloop.channel import Channel, as_patterns
from sensorloop.errors import InvalidError, LimitError, UnavailableError
from sensorloop.join import Joiner
from sensorloop.sender import split
from sensorloop.v1 import bus_pb2 as pb
from sensorloop.v1.encoder_pb2 import GetEncoderStatusRequest, GetEncoderStatusResponse
from sensorloop.v1.encoder_pb2_grpc import EncoderServiceStub
from sensorloop.v1.osi_pb2 import Measurement

STALL_SECONDS = 10.0
JOIN_WAIT_SECONDS = 0.25


class Connection:
    """Makes publishers and subscriptions, which outlive a restart of the bus. Thread-safe."""

    def __init__(
        self,
        address: str | None = None,
        *,
        name: str = "",
        shared_memory: bool = True,
        stall_seconds: float = STALL_SECONDS,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        local: bool = False,
        job: str = "",
        access: Access | None = None,
    ) -> None:
        """Connects to `address`: by default $SENSORLOOP_ADDRESS, and then localhost:50051.

        `name` is what others' error messages call this program. `stall_seconds` is how long a
        publisher waits without progress before it raises. A `ca_file` turns TLS on, and has the
        certificates to trust. By default that and the `token` come from $SENSORLOOP_CA_FILE and
        $SENSORLOOP_TOKEN or $SENSORLOOP_TOKEN_FILE. With `local`, subscriptions get no channel of
        another host. `job` and `access` are for services.
        """
        if not (isinstance(stall_seconds, int | float) and stall_seconds > 0):
            raise InvalidError(f"stall_seconds is a number above 0, not {stall_seconds!r}")
        stall_seconds = min(stall_seconds, threading.TIMEOUT_MAX / 2)
        self._endpoint = Endpoint(address, shared_memory, access or Access.of(token, ca_file))
        try:
            self._endpoint.greet()
        except BaseException:
            self._endpoint.close()
            raise
        self.address = self._endpoint.address
        self.jobs = Jobs(self._endpoint)
        self.replays = Replays(self._endpoint, self.jobs)
        self.recordings = Recordings(self._endpoint, self.jobs)
        self.monitor = Monitor(self._endpoint)
        program = name or job or Path(sys.argv[0]).name or "python"
        self.client = f"{program} (pid {os.getpid()} on {socket.gethostname()})"
        self._job, self._local, self._stall_seconds = job, local, stall_seconds
        self._lock = threading.Lock()
        self._outbox: Outbox | None = None
        self._receivers: weakref.WeakSet[Receiver] = weakref.WeakSet()
        self._subscriptions: weakref.WeakSet[Subscription | Join] = weakref.WeakSet()
        self._closed, self._pid = False, os.getpid()
        # A script that just ends has its last samples flushed all the same.
        atexit.register(self.close)

    def publisher(
        self,
        channel: str | Channel,
        *,
        live: bool = False,
        start: Position | None = None,
        replacing: Publisher | None = None,
        **fields: Any,
    ) -> Publisher:
        """Takes a channel, given by its name and the fields of `Channel`.

        A publisher waits for a lossless subscriber that is full. A `live` one, a sensor that
        cannot wait, goes on, and that subscriber alone sees a gap. With `start`, a service goes on
        as a publisher that it was before a restart. `replacing` closes one of this connection's
        publishers in the same step, so that no subscription ends while a description changes.
        """
        return self._shared_outbox().open(Channel.of(channel, **fields), live, start, replacing)

    def subscribe(
        self,
        *patterns: str | Iterable[str],
        latest: bool = False,
        queue_bytes: int = DEFAULT_QUEUE_BYTES,
        compress: bool = False,
        encode: str | Mapping[str, Any] | None = None,
    ) -> Subscription:
        """Subscribes to the channels that match, now or later; in force when this returns.

        It is lossless, and full at a backlog of `queue_bytes`. With `latest` it gives only each
        channel's newest sample, and never holds a publisher back. What other hosts publish crosses
        the network in zstd with `compress`; with `encode`, a profile or the encoder's settings,
        their pictures come encoded.
        """
        receiver = self.batches(
            *patterns,
            queue_bytes=queue_bytes,
            latest=latest,
            early=not latest,
            compress=compress,
            encode=encode,
        )
        subscription = (LatestSubscription if latest else Subscription)(receiver)
        # Otherwise a loop that was left with `break` would hold its publishers back for ever.
        weakref.finalize(subscription, receiver.abandon).atexit = False
        self._subscriptions.add(subscription)
        return subscription

    def join(
        self,
        lead: str,
        others: str | Sequence[str],
        *,
        max_age_ns: int,
        wait: float = JOIN_WAIT_SECONDS,
    ) -> Join:
        """For each sample of `lead`, the newest one of each other channel that is not later.

        A lead sample is held until every other channel has reached its time, or for `wait` seconds.
        """
        joiner = Joiner(lead, others, max_age_ns)
        with ExitStack() as on_error:
            join = Join(on_error.enter_context(self.subscribe(joiner.names)), joiner, wait)
            on_error.pop_all()
        self._subscriptions.add(join)
        return join

    def images(self, requests: Mapping[str, str | Mapping[str, Any]]) -> Images:
        """Pulls pictures of one instant from the encoder, by a profile or settings for each."""
        return Images(self._endpoint, requests)

    def sense(
        self, frames: Iterable[Any], rig: Mapping[str, Any], *, views: bool = False
    ) -> Iterator[Measurement]:
        """What the OSI service's sensors make of GroundTruth or SensorView messages.

        Bytes are taken for a serialized GroundTruth. `rig` has the fields of a rig file.
        """
        return sense(self._endpoint, frames, rig, views)

    def encoder_status(self) -> GetEncoderStatusResponse:
        """Which back end the encoder and each of its sessions run on, and why."""
        with self._endpoint.service("encoder") as channel:
            ask = EncoderServiceStub(channel).GetEncoderStatus
            return ask(GetEncoderStatusRequest(), timeout=CALL_SECONDS)

    def batches(
        self,
        *patterns: str | Iterable[str],
        queue_bytes: int = DEFAULT_QUEUE_BYTES,
        latest: bool = False,
        early: bool = False,
        outputs: Sequence[str] = (),
        keep_bytes: int = 0,
        resume: Mapping[str, Position] | None = None,
        compress: bool = False,
        encode: str | Mapping[str, Any] | None = None,
    ) -> Receiver:
        """Subscribes to whole batches, as services do; bus.proto explains the options."""
        if not (isinstance(queue_bytes, int | float) and 0 < queue_bytes <= MAX_QUEUE_BYTES):
            raise LimitError(f"queue_bytes is from 1 to {MAX_QUEUE_BYTES}, not {queue_bytes}")
        start = pb.SubscribeRequest.Start(
            patterns=as_patterns(patterns),
            latest=latest,
            queue_bytes=int(queue_bytes),
            acknowledges=True,
            early=early,
            client=self.client,
            job=self._job,
            outputs=outputs,
            keep_bytes=keep_bytes,
            local=self._local,
            compress=compress,
            encode=None if encode is None else encode_settings(encode, "encode"),
        )
        receiver = Receiver(self._endpoint, start, self._flush, resume)
        self._receivers.add(receiver)
        return receiver

    def send_batches(self, batches: Iterable[tuple[Publisher, Batch]]) -> None:
        """Sends batches of several publishers together, all or none, with their rows unchanged."""
        pieces = []
        for publisher, batch in batches:
            if batch.channel != publisher.channel:
                raise InvalidError(f"{publisher.channel.name}: the batch is of another channel")
            pieces += [(publisher, p._replace(data=publisher.stage(p.data))) for p in split(batch)]
        self._shared_outbox().put(pieces)

    def begin_lockstep(self) -> None:
        """From now on, each sample of this connection is a step; docs/bus.md has the rules."""
        self._shared_outbox().begin_lockstep()

    def end_lockstep(self) -> None:
        """Lets the participants go. Steps that are left are delivered like any other sample."""
        self._shared_outbox().end_lockstep()

    def settle(self, timeout: float) -> bool:
        """Whether all that was sent has found room, or in lockstep is done, within `timeout` s."""
        return self._shared_outbox().settle(timeout)

    def channels(self) -> pb.ListChannelsResponse:
        """The channels and subscribers on the bus now."""
        return self._endpoint.channels()

    def services(self) -> dict[str, pb.Service]:
        """The services that run now, by name."""
        return self._endpoint.services()

    def hosts(self) -> list[pb.HostStatus]:
        """This host, and then those that share its Redis."""
        return self._endpoint.hosts()

    def on(self, host: str, **options: Any) -> "Connection":
        """A further connection, to the bus of the `host` NAME or NAME:PORT."""
        address, access = way_to(self._endpoint, host) or (self.address, self._endpoint.access)
        return Connection(address, access=access, **options)

    def close(self) -> None:
        """Ends the subscriptions, and flushes and closes the publishers."""
        with self._lock:
            if self._closed or os.getpid() != self._pid:
                return
            self._closed = True
        atexit.unregister(self.close)
        for source in *self._subscriptions, *self._receivers:
            source.close()
        try:
            if self._outbox:
                self._outbox.close()
        finally:
            self._endpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _flush(self) -> None:
        if self._outbox:
            self._outbox.flush_all()

    def _shared_outbox(self) -> Outbox:
        with self._lock:
            if self._closed:
                raise UnavailableError("the connection is closed")
            if self._outbox is None:
                self._outbox = Outbox(self._endpoint, self.client, self._job, self._stall_seconds)
            return self._outbox


connect = Connection
