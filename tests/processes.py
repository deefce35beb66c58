"""Real processes for the tests."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import sensorloop
from sensorloop.services import SERVICES
from sensorloop_runtime.host import free_port

COMMAND = str(Path(sys.executable).with_name("sensorloop"))
PATIENCE = 20


def eventually(condition, seconds=PATIENCE, pause=0.01):
    """The first true result of `condition`, which may find the bus away meanwhile."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(sensorloop.UnavailableError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(pause)


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def take(source, count):
    return [source.receive(PATIENCE) for _ in range(count)]


def run(*arguments, **options):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def failure(*arguments):
    """The one line with which the command fails."""
    result = run(*arguments)
    assert result.returncode == 1, result
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


@contextlib.contextmanager
def started(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def python(code, *arguments):
    prelude = "import sys, numpy as np, sensorloop\n"
    return started(sys.executable, "-c", prelude + textwrap.dedent(code), *arguments)


class Bus:
    arguments = ("serve", "bus")
    services = 1
    stderr = None

    def __init__(self, folder, config="", shared_memory_mib=1024, **access):
        self.access = access
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.data = folder / "data"
        self.config = folder / "config.yaml"
        self.config.write_text(f"shared_memory_mib: {shared_memory_mib}\n{config}")

    def start(self):
        options = ["--port", self.port, "--data", self.data, "--config", self.config]
        command = map(str, [COMMAND, *self.arguments, *options])
        self.process = subprocess.Popen(
            list(command), stdout=subprocess.PIPE, stderr=self.stderr, text=True
        )
        eventually(lambda: len(self.listed()) == self.services)

    def connect(self, **options):
        return sensorloop.connect(self.address, **self.access | options)

    def listed(self):
        with self.connect() as loop:
            return loop.services()

    def status(self):
        with self.connect() as loop:
            return loop.channels()

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)
        self.process.stdout.close()
        return self.process.returncode

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


class Up(Bus):
    arguments = ("up", "--http-port", "0")
    services = len(SERVICES)

    def start(self):
        super().start()
        self.metrics_url = self.process.stdout.readline().split(", ")[1]

    def restart(self, name, how=signal.SIGKILL):
        pid = self.listed()[name].pid
        os.kill(pid, how)
        eventually(lambda: len(now := self.listed()) == self.services and now[name].pid != pid)


class Service:
    """One service beside a `Bus`, with that one's settings."""

    def __init__(self, bus, name, data=None):
        self.bus, self.name, self.data = bus, name, data or bus.data

    def start(self):
        options = "--port", self.bus.port, "--data", self.data, "--config", self.bus.config
        self.process = subprocess.Popen([*map(str, (COMMAND, "serve", self.name, *options))])
        eventually(lambda: getattr(self.bus.listed().get(self.name), "pid", 0) == self.process.pid)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.wait(PATIENCE)
        eventually(lambda: self.name not in self.bus.listed())

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


class RedisServer:
    """It keeps nothing across a restart."""

    password = "the password of redis"

    def __init__(self):
        self.port = free_port()
        self.config = f"redis: 127.0.0.1:{self.port}\nredis_password: {self.password}\n"
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=self.password, retry=Retry(NoBackoff(), 0)
        )

    def start(self):
        options = "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass"
        command = [program("redis-server"), *options, self.password]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
