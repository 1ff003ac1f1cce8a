"""What the members of a job on several machines tell each other."""

from ipaddress import IPv4Address

from pydantic import Field

from tuneyard.common.schema import Message

MOST_MACHINES = 64
LINK_SECONDS = 20
"""How long a member tries to reach another."""
SLOW_SHARE = 0.7
"""A machine counts as slow under this share of the quickest one's speed."""

LINK_FAILED = "link_failed"
MEMBER_LOST = "member_lost"
"""The code of a failure that only follows from another member's."""


def labelled(line: str, machine: int) -> str:
    """A line of the log, which a search for its label finds. `machine` counts from 0."""
    return f"[machine {machine + 1}] {line}"


def speed_metric(machine: int) -> str:
    return f"machine_speed/{machine + 1}"


class Contact(Message):
    """Where the others reach a member."""

    name: str = Field(max_length=200)
    interface: str = Field(max_length=64)
    address: IPv4Address
    link_port: int = Field(ge=1, le=65_535)
    trainer_port: int | None = Field(None, ge=1, le=65_535)
    """Set once it has tested its links and has its files. The ranks meet at the first member's."""


class Rendezvous(Message):
    """What torchrun needs on one machine."""

    machine: int
    members: list[Contact]
    shares_folder: bool = False
    """All machines see one work folder, as on a cluster."""
