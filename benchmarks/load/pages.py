"""How long pages take to be served, and a long chart to be drawn."""

import json
import sys
import time
from dataclasses import dataclass

from django.conf import settings
from playwright.sync_api import sync_playwright

from benchmarks.load.connection import Connection
from benchmarks.load.seed import SPIKE
from benchmarks.load.server import METRICS_TOKEN, Web
from tests.support.pages import QUIET
from tests.support.processes import find_program

_WARM_UPS = 3


@dataclass(frozen=True)
class Request:
    web: Web
    path: str
    shows: str
    """Text that the answer must have, so that an empty page cannot pass for a quick one."""


def signed_in(port: int, session: str) -> Connection:
    return Connection(port, {"Cookie": f"{settings.SESSION_COOKIE_NAME}={session}"})


async def milliseconds_of(requests: list[Request], session: str, repeats: int) -> list[list[float]]:
    """For each request. They take turns, so that a slow spell of the machine falls on all alike."""
    scraper = {"Authorization": f"Bearer {METRICS_TOKEN}"}
    browsers = [
        Connection(item.web.port, scraper) if item.path == "/metrics" else signed_in(item.web.port, session)
        for item in requests
    ]
    times: list[list[float]] = [[] for _ in requests]
    for _ in range(_WARM_UPS + repeats):
        for request, browser, taken in zip(requests, browsers, times, strict=True):
            start = time.perf_counter()
            answer = await browser.call(request.path)
            taken.append(1000 * (time.perf_counter() - start))
            if request.shows.encode() not in answer:
                sys.exit(f"{request.path} does not show {request.shows}.")
    for browser in browsers:
        browser.close()
    return [taken[_WARM_UPS:] for taken in times]


async def zooms(web: Web, session: str, job_id: str, steps: int, spike_step: int) -> list[tuple[float, bool]]:
    """From the whole job down to single steps around the spike: the milliseconds, and whether it is at its step."""
    browser, found, reach = signed_in(web.port, session), [], steps
    while reach >= 100:
        asked = f"first_step={max(0, spike_step - reach)}&last_step={spike_step + reach}"
        start = time.perf_counter()
        answer = await browser.call(f"/api/v1/jobs/{job_id}/series?{asked}")
        milliseconds, loss = 1000 * (time.perf_counter() - start), json.loads(answer)["metrics"]["loss"]
        found.append((milliseconds, max(zip(loss["high"], loss["high_step"], strict=True)) == (SPIKE, spike_step)))
        reach //= 2
    browser.close()
    return found


def openings(web: Web, session: str, job_id: str, repeats: int) -> list[tuple[float, bool]]:
    """In Chromium with an empty cache: the milliseconds until the loss is drawn, and whether the spike is in it."""
    found = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"), args=QUIET)
        for _ in range(1 + repeats):
            with browser.new_context() as context:
                context.add_cookies([{"name": settings.SESSION_COOKIE_NAME, "value": session, "url": web.url}])
                context.add_init_script(_NOTE_WHEN_DRAWN)
                page = context.new_page()
                page.goto(f"{web.url}/jobs/{job_id}", wait_until="commit")
                milliseconds = page.evaluate("window.drawn")
                label = page.locator("#chart-loss").get_attribute("aria-label") or ""
                found.append((milliseconds, f"highest {SPIKE}," in label))
    # The first is the browser's own start.
    return found[1:]


# On the page's clock, which starts with the navigation. A timer set in a frame runs after that frame is painted.
_NOTE_WHEN_DRAWN = """
window.drawn = new Promise((resolve, reject) => {
  const look = () => document.querySelector("#chart-loss path.line")
    ? setTimeout(() => resolve(performance.now()))
    : requestAnimationFrame(look);
  requestAnimationFrame(look);
  setTimeout(() => reject(new Error("The chart was not drawn in a minute.")), 60000);
});
"""
