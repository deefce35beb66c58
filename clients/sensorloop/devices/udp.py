"""Payloads as UDP datagrams, as a lidar sends its packets."""

import socket
from collections.abc import Iterable
from typing import Self

from sensorloop.address import udp_address
from sensorloop.errors import Error, LimitError
from sensorloop.sample import Sample

MAX_DATAGRAM_BYTES = 65_507


class UdpTarget:
    """One address. Like a sensor, it does not mind whether anybody listens there."""

    def __init__(self, address: str) -> None:
        self._address, (family, self._to) = address, udp_address(address)
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)

    def send(self, payload: memoryview) -> None:
        if len(payload) > MAX_DATAGRAM_BYTES:
            raise LimitError(
                f"a payload of {len(payload)} bytes does not fit a datagram of {MAX_DATAGRAM_BYTES}"
            )
        try:
            self._socket.sendto(payload, self._to)
        except OSError as error:
            raise Error(f"cannot send to {self._address}: {error.strerror}") from None

    def forward(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self.send(sample.payload)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
