"""Stops any Python socket that is not on loopback before it is used, and notes it in $STRAYS."""

import os
import sys
from pathlib import Path


def guard(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = arguments[1]
        # urllib3 binds to ::1 when it is imported, to see whether there is IPv6.
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1"):
            with Path(os.environ["STRAYS"]).open("a") as strays:
                print(event, address, file=strays)
            raise PermissionError(f"{address} is not on loopback")


sys.addaudithook(guard)
