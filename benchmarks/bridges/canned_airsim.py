"""A server whose answers are packed beforehand, so that only the client's cost is left."""

import socket
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 1920, 1080
DEPTH = 1
_STAMP = 0x0123456789ABCDEF


def picture(image_type: int) -> NDArray[Any]:
    chance = np.random.default_rng(image_type)
    if image_type == DEPTH:
        return 100 * chance.random((HEIGHT, WIDTH), np.float32)
    return chance.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def serve(pipe: Connection) -> None:
    """In the dialect of Cosys-AirSim, for which there is a client to compare with."""
    packed = {kind: _packed(kind) for kind in (0, DEPTH, 5)}
    stamps = count(1)

    def answer(connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        unpacker = msgpack.Unpacker()
        with connection, suppress(OSError):
            while data := connection.recv(1 << 16):
                unpacker.feed(data)
                for _, number, method, arguments in unpacker:
                    if (method, len(arguments)) != ("simGetImages", 2):
                        connection.sendall(msgpack.packb([1, number, "no such method", None]))
                        continue
                    connection.sendall(
                        msgpack.packb([1, number, None, [0] * len(arguments[0])])[
                            : -len(arguments[0])
                        ]
                    )
                    for request in arguments[0]:
                        connection.sendall(packed[request["image_type"]])
                        connection.sendall(next(stamps).to_bytes(8))

    with socket.create_server(("127.0.0.1", 0)) as server:
        pipe.send("ready")
        pipe.send(server.getsockname()[1])
        Thread(target=_accept, args=(server, answer), daemon=True).start()
        pipe.poll(None)


def _accept(server: socket.socket, answer: Any) -> None:
    with suppress(OSError):
        while True:
            Thread(target=answer, args=[server.accept()[0]], daemon=True).start()


def _packed(kind: int) -> bytes:
    """Up to the eight bytes of its stamp."""
    pixels = picture(kind)
    response = {
        "image_data_uint8": b"" if kind == DEPTH else pixels.tobytes(),
        "image_data_float": pixels.ravel().tolist() if kind == DEPTH else [],
        "width": WIDTH,
        "height": HEIGHT,
        "annotation_name": "",
        "time_stamp": _STAMP,
    }
    return bytes(msgpack.packb(response, use_single_float=True))[:-8]
