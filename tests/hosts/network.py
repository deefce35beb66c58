"""Hosts in network namespaces of their own, on a switch in a third. None can reach the test's."""

import subprocess
from contextlib import ExitStack

import pytest

from tests.processes import program

SWITCH_ADDRESS = "10.77.0.254"
_CLONE_NEWNET = 0x40000000


class Network:
    """The namespaces have no names. Each goes with its last process, however the test ends."""

    def __enter__(self):
        self._ip, self._holders = program("ip"), {}
        self._nsenter, self._unshare = program("nsenter"), program("unshare")
        if subprocess.run(
            [self._unshare, "--net", self._ip, "link", "add", "type", "veth"], capture_output=True
        ).returncode:
            pytest.skip("there is no right to make network namespaces and veth pairs")
        with ExitStack() as stack:
            self._stack = stack
            self._make("switch")
            self.ip("switch", "link add name lan type bridge")
            self.ip("switch", f"address add {SWITCH_ADDRESS}/24 dev lan")
            self.ip("switch", "link set lan up")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add(self, name):
        self._make(name)
        peer = f"peer name eth0 netns {self._holders[name].pid}"
        self.ip("switch", f"link add name port-{name} type veth {peer}")
        self.ip("switch", f"link set port-{name} master lan up")
        self.ip(name, f"address add 10.77.0.{len(self._holders)}/24 dev eth0")
        self.ip(name, "link set eth0 up")

    def cut(self, name):
        """Its packets vanish, and neither side is told."""
        self.ip("switch", f"link set port-{name} nomaster")

    def mend(self, name):
        self.ip("switch", f"link set port-{name} master lan")

    def inside(self, name):
        """What comes before a command that is to run there."""
        return self._nsenter, f"--net=/proc/{self._holders[name].pid}/ns/net"

    def ip(self, name, words):
        subprocess.run([*self.inside(name), self._ip, *words.split()], check=True)

    def _make(self, name):
        command = [self._unshare, "--net", "sh", "-c", "echo; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holders[name] = self._stack.enter_context(subprocess.Popen(command, **pipes))
        self._holders[name].stdout.readline()
        self.ip(name, "link set lo up")
