import asyncio

import numpy as np
import pytest

import sensorloop


def test_one_event_loop_publishes_and_subscribes_under_back_pressure(bus, shared_memory):
    async def main():
        async with sensorloop.aio.connect(bus.address, shared_memory=shared_memory) as loop:
            samples = await loop.subscribe("aio", queue_bytes=1)
            publisher = await loop.publisher("aio", encoding="raw")

            async def send():
                for n in range(100):
                    await publisher.send(bytes([n]) * (1 << 20 if n % 2 else 4), time_ns=n)
                await publisher.send_many([b"d", b"e"], times_ns=[100, 101])
                async with publisher.lend(time_ns=102, size=1 << 20) as buffer:
                    buffer[:] = 102

            sending, seen = asyncio.create_task(send()), []
            async for sample in samples:
                seen.append((sample.time_ns, *np.unique(sample.array())))
                if len(seen) == 103:
                    await samples.close()
            await sending
            return seen

    assert asyncio.run(main()) == [(n, n) for n in range(103)]


def test_cancelled_waits_lose_nothing(bus):
    async def main():
        async with sensorloop.aio.connect(bus.address) as loop:
            samples = await loop.subscribe("cancel")
            publisher = await loop.publisher("cancel", encoding="raw")
            with pytest.raises(sensorloop.WaitError):
                await samples.receive(0.01)
            for n in range(20):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(samples.receive(), 0.002)
                await publisher.send(b"", time_ns=n)
                assert (await samples.receive(10)).time_ns == n

    asyncio.run(main())


def test_joins_and_errors_are_the_same(bus):
    async def main():
        async with sensorloop.aio.connect(bus.address) as loop:
            joined = await loop.join("a", ["b"], max_age_ns=5)
            a, b = [await loop.publisher(name, encoding="raw") for name in "ab"]
            with pytest.raises(sensorloop.ConflictError):
                await loop.publisher("a", encoding="raw")
            await a.send(b"", time_ns=10)
            await b.send_many([b"", b""], times_ns=[8, 11])
            return await joined.receive(10)

    assert asyncio.run(main()).others["b"].time_ns == 8
