"""Which hosts a bus calls and shows, as their leases come and go."""

import asyncio

import pytest

import sensorloop
from sensorloop.v1.bus_pb2 import Service
from sensorloop_bus.broker import Broker
from sensorloop_bus.hosts import neighbour, neighbourhood
from sensorloop_bus.pool import Pool
from sensorloop_runtime.config import load_settings
from sensorloop_runtime.host import free_port
from sensorloop_runtime.mirror import Store
from tests.hosts.cluster import host

KEY = "sensorloop:service:x:1:bus"


def test_an_absent_host_is_hidden_but_remembered_and_called_while_redis_is_away(
    redis_server, tmp_path, monkeypatch
):
    monkeypatch.setattr(neighbourhood, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(neighbour, "RETRY_SECONDS", 0.01)
    (tmp_path / "settings.yaml").write_text(redis_server.config)
    settings = load_settings(tmp_path / "settings.yaml", port=free_port())
    lease = Service(host="x:1", address="127.0.0.1", port=free_port()).SerializeToString()

    async def main():
        hosts = neighbourhood.Neighbourhood(Broker(Pool(1 << 20)), settings, Store(settings))

        async def shown(*words):
            async with asyncio.timeout(20):
                while not (
                    len(found := hosts.statuses()) == len(words)
                    and all(word in found[0].problem for word in words)
                ):
                    await asyncio.sleep(0.01)

        redis_server.client.hset(KEY, "bus", lease)
        await shown("it has to set `listen`")
        known = dict(hosts._neighbours)
        with monkeypatch.context() as soon:
            soon.setattr(neighbour, "FORGET_SECONDS", 0.05)
            redis_server.client.delete(KEY)
            await shown()
            await asyncio.sleep(0.05)
            redis_server.client.hset(KEY, "bus", lease)
            await shown("no bus answers")
        assert hosts._neighbours == known
        redis_server.client.delete(KEY)
        await shown("its lease in Redis has ended")
        redis_server.kill()
        await shown("no bus answers")
        await hosts.close()

    asyncio.run(main())


@pytest.mark.slow
def test_all_hosts_is_not_taken_for_this_one_where_redis_is_away(redis_server, tmp_path):
    redis_server.kill()
    refused = pytest.raises(sensorloop.UnavailableError, match="Redis at")
    with host(tmp_path, "a", redis_server) as a, a.connect() as loop, refused:
        loop.recordings.start("r", all_hosts=True)
