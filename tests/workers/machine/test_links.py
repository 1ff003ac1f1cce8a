"""Members that test their links across real network namespaces."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.networks import private_networks
from tuneyard.common.errors import UnavailableError
from tuneyard.workers.machine import links


@pytest.fixture
def networks(monkeypatch):
    monkeypatch.setattr(links, "LINK_SECONDS", 1)
    with private_networks("one", "two") as networks:
        yield networks


def meet(networks, interfaces=("fast", "fast")):
    """What each member found, or its error."""
    contacts = {}

    def member(machine):
        def exchange(own):
            contacts[machine] = own
            return [contacts[place] for place in (0, 1)] if len(contacts) == 2 else []

        with networks.inside(name := networks.hosts[machine]):
            try:
                return links.Meeting(name, interfaces[machine], machine, exchange).test_links()
            except UnavailableError as error:
                return f"{error.code}: {error.message}"

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(member, (0, 1)))


def test_a_sound_link_passes(networks):
    assert meet(networks)[0].startswith("one (10.78.0.2 on fast) reaches the other machines. Its slowest link, to two,")


def test_a_firewall_is_named(networks):
    with networks.cut_off("two", "fast"):
        found = meet(networks)[0]

    assert found.startswith("link_failed: one (10.78.0.2 on fast) cannot reach two (10.78.0.3 on fast) on port")
    assert "open the firewall" in found


def test_an_interface_that_leads_nowhere_is_named(networks):
    assert all("leads to no other machine" in found for found in meet(networks, ("fast", "lo")))


def test_a_link_that_drops_large_packets_is_named(networks):
    for host in networks.hosts:
        # Without segments of their own, packets cross a virtual link whatever its MTU.
        networks.ip(host, "link set fast mtu 9000 gso_max_segs 1")

    assert "the same MTU" in meet(networks)[0]
