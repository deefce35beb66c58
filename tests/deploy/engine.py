"""A stand-in for Docker's engine, which runs what Compose makes of compose.yaml as local processes.

Commands, variables, health checks and the order of starts are Compose's own. A volume is a folder,
whose path takes the place of the mount's. There are no images, users, GPUs or Grafana here.
"""

import graphlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from sensorloop.services import PORTS
from sensorloop_runtime.host import free_port
from tests.processes import COMMAND, PATIENCE, program

ROOT = Path(__file__).parents[2]
ENTRY_POINTS = {"sensorloop": [COMMAND], "redis": [], "prom/prometheus": ["prometheus"]}


def resolved(*overrides, profile="demo", **variables):
    files = [f"--file={ROOT / name}" for name in ("compose.yaml", *overrides)]
    command = [program("docker-compose"), *files, f"--profile={profile}", "config", "--format=json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert not result.stderr
    return json.loads(result.stdout.replace("$$", "$"))["services"]


class Stack:
    def __init__(self, folder, *overrides, environment=(), **variables):
        for name in "redis-server", "prometheus":
            program(name)
        self.ports = {name: free_port() for name in PORTS}
        self.data, self.state, self.log = folder / "data", folder / "state", folder / "log"
        variables |= {PORTS[name][1]: str(port) for name, port in self.ports.items()}
        variables |= {"SENSORLOOP_UID": str(os.getuid()), "SENSORLOOP_GID": str(os.getgid())}
        self.services = resolved(*overrides, SENSORLOOP_DATA=str(self.data), **variables)
        del self.services["grafana"]
        self._folder, self._environment, self.processes = folder, dict(environment), {}

    def __enter__(self):
        needs = {name: service.get("depends_on", ()) for name, service in self.services.items()}
        try:
            for name in graphlib.TopologicalSorter(needs).static_order():
                service = self.services[name]
                entry = ENTRY_POINTS[service["image"].partition(":")[0]]
                self.processes[name] = self._run(name, [*entry, *service["command"]])
                if service["restart"] == "no":
                    assert self.processes[name].wait() == 0, self.log.read_text()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes.values()):
            process.terminate()
            process.wait(PATIENCE)

    def is_healthy(self, name):
        kind, *words = self.services[name]["healthcheck"]["test"]
        command = ["sh", "-c", *words] if kind == "CMD-SHELL" else words
        return self._run(name, command).wait(100) == 0

    def _run(self, name, command):
        service = self.services[name]
        mounts = {v["target"]: self._source(name, v) for v in service["volumes"]}
        targets = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, mounts))})")

        def mounted(text):
            return targets.sub(lambda found: str(mounts[found[0]]), text)

        for source in mounts.values():
            for file in source.glob("*.yaml") if source.parent.name == "mounts" else ():
                file.write_text(mounted(file.read_text()))
        environment = {key: mounted(value) for key, value in service.get("environment", {}).items()}
        environment["PATH"] = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
        with self.log.open("a") as log:
            return subprocess.Popen(
                list(map(mounted, command)),
                env=environment | self._environment,
                stdout=log,
                stderr=log,
            )

    def _source(self, name, volume):
        if volume["type"] == "volume":
            return self._folder / volume["source"]
        source = Path(volume["source"])
        if not source.is_relative_to(ROOT) or source.is_file():
            return source
        # A copy, in which the paths of the other mounts can be replaced.
        copy = self._folder / "mounts" / name
        return copy if copy.exists() else shutil.copytree(source, copy)
