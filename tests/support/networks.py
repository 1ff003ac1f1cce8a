"""Several hosts on this machine: network namespaces with no way out, on an office network and a fast one."""

import ctypes
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.processes import find_program, missing

_CLONE_NEWNET = 0x40000000
SUBNETS = {"office": "10.77.0", "fast": "10.78.0"}
HUB = f"{SUBNETS['office']}.1"


class Networks:
    """The hub has a bridge for each network, and an address on the office's."""

    def __init__(self, stack):
        self._stack, self._prefix, self.hosts = stack, f"tuneyard-{secrets.token_hex(3)}", []
        self._add_namespace("hub")
        for name in SUBNETS:
            self.ip("hub", f"link add {name} up type bridge")
        self.ip("hub", f"address add {HUB}/24 dev office")

    def _add_namespace(self, host):
        ip = find_program("ip")
        if (made := subprocess.run([ip, "netns", "add", self.namespace(host)], capture_output=True)).returncode:
            missing(f"A network namespace cannot be made here: {made.stderr.decode()}")
        self._stack.callback(subprocess.run, [ip, "netns", "delete", self.namespace(host)])
        self.ip(host, "link set lo up")

    def namespace(self, host):
        return f"{self._prefix}-{host}"

    def ip(self, host, command):
        subprocess.run([find_program("ip"), "-netns", self.namespace(host), *command.split()], check=True)

    def add_host(self, host):
        self._add_namespace(host)
        self.hosts.append(host)
        for name in SUBNETS:
            self.ip(
                "hub", f"link add {name}-{host} up master {name} type veth peer {name} netns {self.namespace(host)}"
            )
            self.ip(host, f"address add {self.address(host, name)}/24 dev {name}")
            self.ip(host, f"link set {name} up")

    def address(self, host, network):
        return f"{SUBNETS[network]}.{self.hosts.index(host) + 2}"

    def on(self, host):
        """To put before a command. It keeps the command's process id."""
        return [find_program("nsenter"), f"--net=/run/netns/{self.namespace(host)}"]

    @contextmanager
    def cut_off(self, host, network):
        """Its packets vanish, and its own side of the link stays up."""
        self.ip("hub", f"link set {network}-{host} nomaster")
        try:
            yield
        finally:
            self.ip("hub", f"link set {network}-{host} master {network}")

    @contextmanager
    def inside(self, host):
        """Moves this thread there, with the sockets, threads and processes that it then makes."""
        setns = ctypes.CDLL(None, use_errno=True).setns
        with Path("/proc/thread-self/ns/net").open() as own, Path("/run/netns", self.namespace(host)).open() as other:
            assert setns(other.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
            try:
                yield
            finally:
                assert setns(own.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def private_networks(*hosts):
    with ExitStack() as stack:
        networks = Networks(stack)
        for host in hosts:
            networks.add_host(host)
        yield networks
