"""Real processes for the tests."""

import contextlib
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import sensorloop
from sensorloop.services import SERVICES
from sensorloop_runtime.host import free_port

COMMAND = str(Path(sys.executable).with_name("sensorloop"))
PATIENCE = 20


def eventually(condition, seconds=PATIENCE):
    """The first true result of `condition`, which may find the bus away meanwhile."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(sensorloop.UnavailableError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.01)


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

    def __init__(self, folder, config="", shared_memory_mib=1024):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.data = folder / "data"
        self.config = folder / "config.yaml"
        self.config.write_text(f"shared_memory_mib: {shared_memory_mib}\n{config}")

    def start(self):
        options = ["--port", self.port, "--data", self.data, "--config", self.config]
        command = map(str, [COMMAND, *self.arguments, *options])
        self.process = subprocess.Popen(list(command), stdout=subprocess.PIPE, text=True)
        eventually(lambda: len(self.listed()) == self.services)

    def listed(self):
        with sensorloop.connect(self.address) as loop:
            return loop.services()

    def status(self):
        with sensorloop.connect(self.address) as loop:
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
