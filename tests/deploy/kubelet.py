"""A stand-in for a cluster, which runs what Kustomize renders as local processes.

Each pod has a network namespace, its real ports, and an /etc/hosts for DNS. A volume is a folder,
whose path takes the place of the mount's. There are no images, users, GPUs or policies here.
"""

import base64
import os
import re
import subprocess
from pathlib import Path

import yaml

from tests.processes import COMMAND, program


def rendered(folder):
    """By kind, and by name without the hash of a generated one. It takes no cluster."""
    command = [program("kubectl"), "kustomize", folder]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not result.stderr
    objects = yaml.safe_load_all(result.stdout)
    return {(each["kind"], each["metadata"]["name"].partition("-")[0]): each for each in objects}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


class Cluster:
    def __init__(self, objects, network, folder):
        self.log, self._network, self._folder = folder / "log", network, folder
        self._content = {
            each["metadata"]["name"]: {
                key: base64.b64decode(value).decode() if kind == "Secret" else value
                for key, value in each["data"].items()
            }
            for (kind, _), each in objects.items()
            if kind in ("Secret", "ConfigMap")
        }
        hosts = objects["StatefulSet", "host"]
        self._pods = {f"host-{n}": pod_of(hosts) for n in range(hosts["spec"]["replicas"])}
        self._pods["redis"] = pod_of(objects["Deployment", "redis"])
        self._addresses = {
            name: network.add(name) or self._address(name) for name in [*self._pods, "client"]
        }
        domain = f"{hosts['spec']['serviceName']}.{hosts['metadata']['namespace']}.svc"
        names = {name: f"{name}.{domain}" for name in self._pods}
        names["redis"] = objects["Service", "redis"]["metadata"]["name"]
        lines = [f"{self._addresses[pod]} {name}\n" for pod, name in names.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        self.processes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def start(self, name):
        (container,) = self._pods[name]["containers"]
        command = [*container.get("command", ["sensorloop"]), *container.get("args", ())]
        self.processes[name] = self.execute(name, command)

    def passes(self, name, probe):
        (container,) = self._pods[name]["containers"]
        return self.execute(name, container[probe]["exec"]["command"]).wait(100) == 0

    def execute(self, name, command, **options):
        (container,) = self._pods[name]["containers"]
        mounts = {m["mountPath"]: self.volume(name, m["name"]) for m in container["volumeMounts"]}
        targets = re.compile(rf"(?<![\w/])({'|'.join(mounts)})\b")

        def mounted(text):
            return targets.sub(lambda found: str(mounts[found[0]]), text)

        values = {each["name"]: self._value(name, each) for each in container.get("env", ())}
        environment = {key: mounted(value) for key, value in values.items() if value is not None}
        return self.run(name, map(mounted, command), environment, **options)

    def run(self, name, command, environment, **options):
        with_dns = "unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"'
        command = *self._network.inside(name), *with_dns, self._folder / "hosts", *command
        environment |= {"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"}
        with self.log.open("a") as log:
            streams = {"stdout": log, "stderr": log, "text": True} | options
            return subprocess.Popen(command, env=environment, cwd=self._folder, **streams)

    def volume(self, pod, name):
        if (folder := self._folder / pod / name).exists():
            return folder
        folder.mkdir(parents=True)
        volume = next((each for each in self._pods[pod]["volumes"] if each["name"] == name), {})
        if source := volume.get("secret") or volume.get("configMap"):
            content = self._content[source.get("secretName") or source["name"]]
            for item in source.get("items") or [{"key": key, "path": key} for key in content]:
                (folder / item["path"]).write_text(content[item["key"]])
        return folder

    def _address(self, name):
        command = [*self._network.inside(name), "ip", "-4", "-brief", "address", "show", "eth0"]
        return subprocess.check_output(command, text=True).split()[2].partition("/")[0]

    def _value(self, pod, variable):
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return {"metadata.name": pod, "status.podIP": self._addresses[pod]}[path]
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": True}}}:
                return self._content[name].get(key)
        return variable["value"]
