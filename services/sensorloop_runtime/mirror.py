"""Keeping a copy of some state in Redis. Nothing waits for Redis but the threads here."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from prometheus_client import Gauge

from sensorloop.errors import Error, InvalidError, UnavailableError
from sensorloop_runtime.config import Settings

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
PATIENCE_SECONDS = 1.0
# A field that changes with each write, by which a mirror sees that Redis has lost or missed one.
_STAMP = "@stamp"

REDIS_UP = Gauge("sensorloop_redis_up", "1 while the service reaches its Redis.", ["redis"])

Fields = Mapping[str, bytes]


class Store:
    """Redis, as hashes named sensorloop:KIND:HOST:PORT:PART. Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        # Not at the top: it would cost each start of a service that has no Redis.
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        assert settings.redis
        try:
            self._client: Any = redis.Redis.from_url(
                settings.redis.get_secret_value(),
                password=settings.redis_password.get_secret_value() or None,
                socket_timeout=PATIENCE_SECONDS,
                socket_connect_timeout=PATIENCE_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            # It connects to nothing, and meets an unknown option here, not on a mirror's thread.
            self._client.connection_pool.make_connection()
        except (ValueError, TypeError):
            raise InvalidError(
                "redis: an option after the ? is unknown, or has a wrong value"
            ) from None
        self._failure = redis.RedisError
        self.place = settings.redis_place
        self.host = settings.host
        self._lost = False

    def key(self, kind: str, part: str) -> str:
        return f"sensorloop:{kind}:{self.host}:{part}"

    def read(self, key: str | bytes) -> dict[str, bytes]:
        with self.client() as client:
            fields = {name.decode(): value for name, value in client.hscan_iter(key, count=1000)}
        fields.pop(_STAMP, None)
        return fields

    def read_all(self, kind: str, part: str = "*") -> Iterator[bytes]:
        """The values of that kind, from all hosts."""
        with self.client() as client:
            keys = set(client.scan_iter(f"sensorloop:{kind}:*:{part}", count=1000))
        for key in keys:
            yield from self.read(key).values()

    @contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._client
        except self._failure as error:
            raise UnavailableError(f"Redis at {self.place} cannot be used: {error}") from None

    def note(self, error: Error | None) -> None:
        """Logs only a change."""
        REDIS_UP.labels(self.place).set(error is None)
        if error and not self._lost:
            log.warning("%s; going on without it", error)
        elif self._lost and not error:
            log.info("Redis at %s is back", self.place)
        self._lost = error is not None


def required(store: Store | None) -> Store:
    if store is None:
        raise InvalidError("hosts find each other through Redis, and the setting `redis` is empty")
    return store


class Mirror:
    """Keeps a hash equal to what `fields` gives, and writes it anew when Redis has lost any of it.

    With `lease_seconds`, the hash expires that long after this process has gone.
    """

    def __init__(
        self, store: Store, key: str, fields: Callable[[], Fields], lease_seconds: int = 0
    ) -> None:
        self._store, self._key, self._fields, self._lease = store, key, fields, lease_seconds
        self._written: Fields = {}
        self._stamp = b""
        self._lock = threading.Lock()
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._keep, name="sensorloop-redis", daemon=True)
        self._thread.start()

    def changed(self) -> None:
        """Has the copy made soon."""
        self._wake.set()

    def sync(self, anew: bool = False) -> None:
        with self._lock, self._store.client() as client:
            fields = self._fields()
            intact = not anew and client.hget(self._key, _STAMP) == self._stamp
            before = self._written if intact else {}
            changes = {name: value for name, value in fields.items() if before.get(name) != value}
            gone = before.keys() - fields.keys()
            with client.pipeline() as transaction:
                if not intact:
                    transaction.delete(self._key)
                if gone:
                    transaction.hdel(self._key, *gone)
                if changes or gone or not intact:
                    self._stamp = secrets.token_hex(8).encode()
                    transaction.hset(self._key, mapping={**changes, _STAMP: self._stamp})
                if self._lease:
                    transaction.expire(self._key, self._lease)
                transaction.execute()
            self._written = fields

    def close(self) -> None:
        """Tries a last time, and gives a lease up."""
        self._closed = True
        self._wake.set()
        self._thread.join()
        with suppress(Error):
            if self._lease:
                with self._store.client() as client:
                    client.delete(self._key)
            else:
                self.sync()

    def _keep(self) -> None:
        while not self._closed:
            try:
                self.sync()
                self._store.note(None)
            except UnavailableError as error:
                self._store.note(error)
            except Error as error:
                log.error("%s is not up to date: %s", self._key, error)
            self._wake.wait(CHECK_SECONDS)
            self._wake.clear()
