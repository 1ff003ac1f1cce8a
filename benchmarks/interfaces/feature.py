"""What is timed: a feature's call through each interface, and what it is held against."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from benchmarks.interfaces.site import Site

INTERFACES = ("page", "rest", "client", "command", "openai", "hpcai", "tinker")

Call = Callable[["Site", Any], Any]
"""Takes what the feature's `prepare` gave."""


class Size(NamedTuple):
    rows: int
    steps: int
    answered_rows: int
    tokens: int


SIZES = {"small": Size(200, 20, 10, 6), "large": Size(20_000, 2000, 1000, 600)}


@dataclass(frozen=True)
class Feature:
    calls: dict[str, Call]
    floor_text: str
    floor: Call | dict[str, Call]
    """One for all interfaces, or one for each."""
    prepare: Callable[["Site"], Any] = lambda site: None
    """Runs before each call, and is not timed."""
    times_itself: bool = False

    def floor_of(self, interface: str) -> Call:
        return self.floor[interface] if isinstance(self.floor, dict) else self.floor


def reading(content: Callable[["Site"], bytes], **calls: Call) -> Feature:
    """A feature that only fetches. Its floor is that content from a server of plain files, through a like program."""
    floors = dict.fromkeys(INTERFACES, _get) | {"page": _open_in_browser, "command": _get_in_new_process}
    return Feature(calls, "the same content as a plain file", floors, lambda site: site.as_plain_file(content))


def _get(site: "Site", url: str) -> None:
    site.http.get(url).raise_for_status()


def _open_in_browser(site: "Site", url: str) -> None:
    """A page shows a part of a long list, so its floor has no content."""
    site.page.goto(f"{site.plain_url}/")


def _get_in_new_process(site: "Site", url: str) -> None:
    program = "import httpx, sys; httpx.get(sys.argv[1], trust_env=False).raise_for_status()"
    subprocess.run([sys.executable, "-c", program, url], check=True)
