"""Prints the mean colour of 30 frames, from asyncio."""

import asyncio

import sensorloop


async def main() -> None:
    async with sensorloop.aio.connect() as loop, await loop.subscribe("front/image") as frames:
        async for frame in frames:
            print(frame.sequence, frame.array().mean(axis=(0, 1)).round())
            if frame.sequence == 29:
                break


asyncio.run(main())
