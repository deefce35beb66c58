"""The recorder as a process of its own, beside a bus."""

import hashlib
import os
import subprocess

from prometheus_client.parser import text_string_to_metric_families

import sensorloop
from tests.processes import COMMAND, PATIENCE, eventually

KEY = hashlib.sha256(b"for the tests").digest()


class Service:
    def __init__(self, bus, folder, config="", wrapper=(), **environment):
        self.bus, self.data, self.log = bus, folder / "data", folder / "log"
        self.recordings = self.data / "recordings"
        (folder / "recorder.yaml").write_text(config)
        options = "--port", bus.port, "--data", self.data, "--config", folder / "recorder.yaml"
        self.command = [*map(str, (*wrapper, COMMAND, "serve", "recorder", *options))]
        self.environment = environment

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stderr=log, env=os.environ | self.environment
            )
        eventually(lambda: getattr(self.bus.listed().get("recorder"), "pid", 0) == self.process.pid)

    def stop(self, kill=False):
        self.process.kill() if kill else self.process.terminate()
        self.process.wait(PATIENCE)
        eventually(lambda: "recorder" not in self.bus.listed())

    def metrics(self):
        with sensorloop.connect(self.bus.address) as loop:
            families = text_string_to_metric_families(loop.monitor.metrics("recorder"))
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        assert "Traceback" not in self.log.read_text()
