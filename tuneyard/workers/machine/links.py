"""How a job's machines find each other, and test their links before any of them loads a model. Needs no torch."""

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import IPv4Address

import psutil

from tuneyard.common.errors import UnavailableError
from tuneyard.spec.members import LINK_FAILED, LINK_SECONDS, Contact, Rendezvous

# Enough for full-sized packets, which a link with a wrong MTU drops while it passes small ones.
_TEST_BYTES = 8 * 2**20
_POLL_SECONDS = 0.1


def address_of(interface: str) -> IPv4Address:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }
    if interface not in addresses:
        known = ", ".join(f"{name} ({address})" for name, address in addresses.items())
        cause = f"{socket.gethostname()} has no interface {interface} with an IPv4 address."
        raise UnavailableError(f"{cause} Give the worker one of: {known}.", code=LINK_FAILED)
    return IPv4Address(addresses[interface])


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])


class Meeting:
    """One member's side. `exchange` publishes its contact, and returns everyone's, or nothing while any is missing."""

    def __init__(self, name: str, interface: str, machine: int, exchange: Callable[[Contact], list[Contact]]) -> None:
        address = address_of(interface)
        self._machine, self._exchange = machine, exchange
        # Any port, as NCCL and gloo take any.
        self._listener = socket.create_server((str(address), 0), backlog=128)
        self._own = Contact(name=name, interface=interface, address=address, link_port=self._listener.getsockname()[1])
        threading.Thread(target=self._listen, name="links", daemon=True).start()

    def test_links(self) -> str:
        """Sends to every other member. Returns what it found, in words."""
        members = self._wait_for(lambda member: True)
        others = members[: self._machine] + members[self._machine + 1 :]
        with ThreadPoolExecutor(len(others)) as pool:
            seconds, slowest = max(zip(pool.map(self._test, others), (other.name for other in others), strict=True))
        speed = f"{_TEST_BYTES / 2**20 / seconds:,.0f} MiB/s"
        return f"{_described(self._own)} reaches the other machines. Its slowest link, to {slowest}, carried {speed}."

    def wait_until_all_are_ready(self) -> Rendezvous:
        """Call it once this member could start its trainer. torchrun would give up on one that still downloads."""
        self._own = self._own.model_copy(update={"trainer_port": free_port(str(self._own.address))})
        with self._listener:
            members = self._wait_for(lambda member: member.trainer_port is not None)
            self._listener.shutdown(socket.SHUT_RDWR)
        return Rendezvous(machine=self._machine, members=members)

    def _wait_for(self, is_so: Callable[[Contact], bool]) -> list[Contact]:
        while not ((members := self._exchange(self._own)) and all(map(is_so, members))):
            time.sleep(_POLL_SECONDS)
        return members

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=_receive, args=[self._listener.accept()[0]], daemon=True).start()

    def _test(self, other: Contact) -> float:
        """It keeps trying, so that a member that has failed for another reason has time to say so."""
        give_up_at = time.monotonic() + LINK_SECONDS
        while True:
            connect = partial(socket.create_connection, source_address=(str(self._own.address), 0))
            is_connected = False
            try:
                with connect((str(other.address), other.link_port), max(1, give_up_at - time.monotonic())) as link:
                    is_connected, began = True, time.perf_counter()
                    link.sendall(bytes(_TEST_BYTES))
                    if link.recv(1):
                        return time.perf_counter() - began
                    raise ConnectionResetError(errno.ECONNRESET, "Connection closed")
            except OSError as error:
                if time.monotonic() + 1 >= give_up_at:
                    raise self._explain(other, error, is_connected=is_connected) from None
            time.sleep(1)

    def _explain(self, other: Contact, error: OSError, *, is_connected: bool) -> UnavailableError:
        own, interfaces = self._own, "start the workers with the --interface of the network that they share"
        if is_connected:
            fix = "They connect, but large packets are lost. Have the operator give both interfaces the same MTU."
        elif other.address == own.address or other.address.is_loopback or own.address.is_loopback:
            fix = f"Such an address leads to no other machine. Have the operator {interfaces}."
        elif error.errno == errno.ENETUNREACH:
            fix = f"There is no route between those interfaces. Have the operator {interfaces}."
        else:
            fix = f"Have the operator open the firewall for all TCP ports between them, or {interfaces}."
        cause = f"{_described(own)} cannot reach {_described(other)} on port {other.link_port}"
        return UnavailableError(f"{cause}: {(error.strerror or 'No answer').lower()}. {fix}", code=LINK_FAILED)


def _described(contact: Contact) -> str:
    return f"{contact.name} ({contact.address} on {contact.interface})"


def _receive(link: socket.socket) -> None:
    with link, contextlib.suppress(OSError):
        link.settimeout(LINK_SECONDS)
        left = _TEST_BYTES
        while left > 0 and (received := link.recv(2**20)):
            left -= len(received)
        link.sendall(b".")
