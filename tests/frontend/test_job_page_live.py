"""The job page and the compare page in Chromium, on the showroom's jobs. Reports are simulated, and nothing trains."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import pages
from tuneyard.frontend.templatetags.tuneyard import duration, figure, percent

browser, showroom = pages.browser, pages.showroom
pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser, showroom):
    with pages.visit(browser, showroom, "ada", timezone_id="Asia/Kathmandu") as page:
        yield page


def plan(first_step, total_steps=200):
    return {"type": "plan", "first_step": first_step, "total_steps": total_steps}


def step(number, reward=0.5):
    return {"type": "step", "step": number, "metrics": {"reward": reward, "signal_share": 0.25, "seconds": 12}}


def line(message):
    return {"type": "log", "message": message}


def open_running_job(page, showroom):
    with page.expect_response(re.compile("/stream")):
        page.goto(f"/jobs/{showroom.ids['running']}")
    expect(page.locator("#chart-reward path.line")).to_be_attached()


def expect_chart(page, summary):
    expect(page.locator("#chart-reward")).to_have_attribute("aria-label", re.compile(summary))


def test_steps_and_lines_reach_the_page_with_no_request_and_a_resume_takes_steps_back(page, showroom):
    showroom.report(plan(130), step(130))
    open_running_job(page, showroom)
    asked = []
    page.on("request", lambda sent: re.search("/(machine|rollouts)$", sent.url) or asked.append(sent.url))

    showroom.report(step(131), step(150, reward=7), line("<b>Plain</b> words"))

    expect(page.locator("#step")).to_have_text("150")
    expect(page.locator("[data-metric=reward]")).to_have_text("7")
    expect(page.locator("[data-metric=signal_share]")).to_have_text("25%")
    expect(page.locator("#time-left")).to_contain_text("10 min of training left Until about")
    expect(page.get_by_role("log")).to_contain_text("<b>Plain</b> words")
    expect_chart(page, "steps 1 to 150: .* highest 7,")
    assert asked == []

    showroom.report(plan(101), step(101, reward=0.125))

    expect_chart(page, r"steps 1 to 101: .* highest 0\.\d+, last 0.125")
    expect(page.locator("#step")).to_have_text("101")
    expect(page.get_by_role("log")).to_contain_text("Continuing after step 100.")


def test_a_long_chart_shows_its_spike_and_a_zoom_fetches_each_step(page, showroom):
    showroom.report(plan(101, 5000))
    for first in range(101, 2101, 500):
        showroom.report(*(step(number, 9 if number == 1203 else 0.5) for number in range(first, first + 500)))
    open_running_job(page, showroom)
    chart = page.locator("#chart-reward")
    expect_chart(page, r"steps \d to 2,100: .* highest 9,")
    showroom.report(step(2101, -4), step(2102))
    expect_chart(page, r"steps \d to 2,102: lowest -4,")

    rough = chart.locator(".line").get_attribute("d")
    page.get_by_label("Smoothing").fill("1")
    expect(chart.locator(".line")).not_to_have_attribute("d", rough)
    expect_chart(page, "highest 9,")

    box = chart.bounding_box()
    chart.hover(position={"x": box["width"] * 0.5, "y": 50})
    page.mouse.down()
    chart.hover(position={"x": box["width"] * 0.7, "y": 50})
    page.mouse.up()
    page.mouse.move(0, 0)
    expect(page).to_have_url(re.compile(r"\?from=10\d\d&to=14\d\d$"))

    page.goto(page.url.partition("?")[0] + "?from=1202&to=1206")
    expect_chart(page, "steps 1,202 to 1,206: lowest 0.5, highest 9,")
    chart.press("Home")
    chart.press("ArrowRight")
    expect(chart.locator(".tip")).to_have_text("Step 1,203Reward9")

    page.get_by_role("button", name="Reset").click()
    expect_chart(page, r"steps \d to 2,102")
    expect(chart.locator(".checkpoint")).to_have_count(2)


@pytest.mark.parametrize("section", ["Log", "Machine"])
def test_a_section_stays_where_its_link_put_it_when_the_machines_charts_arrive(page, showroom, section):
    open_running_job(page, showroom)

    page.get_by_role("link", name=section, exact=True).click()

    expect(page.locator("#machine path.line").first).to_be_attached()
    assert 0 < page.get_by_role("heading", name=section, exact=True).bounding_box()["y"] < 120


def test_the_log_follows_until_its_reader_scrolls_up_and_can_be_searched_whole(page, showroom):
    showroom.report(line("A needle (rare)"), *(line(f"Hay {number}.") for number in range(250)))
    open_running_job(page, showroom)
    log, follow = page.get_by_role("log"), page.get_by_role("button", name="Follow")
    page.get_by_role("link", name="Log", exact=True).click()
    showroom.report(line("Followed."))
    expect(log.get_by_text("Followed.")).to_be_in_viewport()
    expect(log).not_to_contain_text("needle")

    log.evaluate("box => box.scrollTop = 300")
    expect(follow).to_have_attribute("aria-pressed", "false")
    showroom.report(line("Not followed."))
    expect(log).to_contain_text("Not followed.")
    assert log.evaluate("box => box.scrollTop") == 300

    page.get_by_role("button", name="Show earlier lines").click()
    expect(log).to_contain_text("A needle (rare)")
    expect(log.get_by_text("Hay 50.")).to_have_count(1)
    follow.click()
    expect(log.get_by_text("Not followed.")).to_be_in_viewport()

    page.reload()
    page.get_by_label("Search the log").fill("NEEDLE (")
    expect(log.locator("mark")).to_have_text(["needle ("])
    showroom.report(line("More hay."), line("Another needle (new)"))
    expect(page.locator("#log-status")).to_have_text("2 lines")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download the log").click()
    assert download.value.path().read_text().count(" Hay ") == 250


@pytest.mark.parametrize("missed", [3, 2100])
def test_a_page_that_was_cut_off_says_so_and_loses_nothing(page, showroom, missed):
    showroom.report(plan(101, 5000), step(101))
    open_running_job(page, showroom)

    page.context.set_offline(True)
    expect(page.locator("#connection")).to_contain_text("cut off from the server")
    showroom.report(line(f"Said before {missed} steps."))
    steps = [step(number) for number in range(102, 102 + missed)]
    for first in range(0, missed, 500):
        showroom.report(*steps[first : first + 500])
    page.context.set_offline(False)

    expect(page.locator("#connection")).to_be_empty()
    expect_chart(page, rf"steps \d to {101 + missed:,}:")
    expect(page.locator("#step")).to_have_text(f"{101 + missed:,}")
    expect(page.get_by_text(f"Said before {missed} steps.")).to_have_count(1)


def test_scripts_write_numbers_as_the_templates_do(page):
    numbers = [
        0,
        60,
        75,
        599,
        600,
        3599,
        3600,
        3725,
        86_400,
        2e-5,
        0.00025,
        0.1234,
        -0.987,
        7,
        99.99,
        1234.56,
        86_400 * 3 + 7300,
    ]
    script = """async (numbers) => {
        const { figure, percent, duration } = await import("/static/tuneyard/format.js");
        return numbers.map((number) => [figure(number), percent(number), duration(Math.abs(number))]);
    }"""

    assert page.evaluate(script, numbers) == [[figure(n), percent(n), duration(abs(n))] for n in numbers]


def test_compared_jobs_are_overlaid_and_one_can_be_hidden(page, showroom):
    page.goto(f"/jobs/{showroom.ids['succeeded']}")
    page.locator("#machine").scroll_into_view_if_needed()
    expect(page.get_by_role("img", name="GPU memory").locator(".line")).to_be_attached()
    page.get_by_role("link", name="Compare").click()
    page.get_by_label("A job to add").select_option(showroom.ids["unchanged"])
    page.get_by_role("button", name="Add").click()

    expect(page.locator("#chart-loss .line")).to_have_count(2)
    expect(page.locator("#differing")).to_contain_text("tuning.rank")
    page.get_by_label("Show the curves of A").uncheck()
    expect(page.locator("#chart-loss g:has(.line)")).to_have_class("tone-1")


def test_the_log_scale_spaces_powers_of_ten_evenly(page, showroom):
    showroom.report(plan(101), *(step(101 + place, 10**-place) for place in range(4)))
    page.goto(f"/jobs/{showroom.ids['running']}?from=101&to=104")

    page.get_by_label("Log scale").check()

    expect(page.locator("#chart-reward text.y")).to_have_text(["0.001", "0.01", "0.1", "1"])
    top, second, third, bottom = page.locator("#chart-reward .dot").evaluate_all(
        "dots => dots.map(dot => dot.cy.baseVal.value)"
    )
    assert [third - second, bottom - third] == pytest.approx([second - top] * 2, abs=0.3)


def test_every_chart_on_the_log_scale_can_be_read_or_says_that_it_is_linear(page, showroom):
    page.goto(f"/jobs/{showroom.ids['succeeded']}")

    page.get_by_label("Log scale").check()

    expect(page.locator("#chart-learning_rate .remark")).to_have_text("Linear, as it reaches 0")
    expect(page.locator("#charts .remark")).to_have_count(1)
    assert page.locator("#chart-tokens_per_second text.y").count() > 1


def test_all_that_the_first_chart_needs_is_named_in_the_page_and_fetched_once(page, showroom):
    page.goto(f"/jobs/{showroom.ids['succeeded']}")
    expect(page.locator("#chart-loss path.line")).to_be_attached()

    fetched = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    named = page.locator("link, script[src]").evaluate_all("tags => tags.map(tag => tag.href ?? tag.src)")
    needed = re.compile(r"\.js|/series|/scores")
    assert sorted(filter(needed.search, fetched)) == sorted(filter(needed.search, named))


def set_hidden(page, is_hidden):
    """Headless Chromium never hides a tab."""
    script = """(value) => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(script, is_hidden)


def test_a_hidden_tab_gives_up_its_stream_and_catches_up_when_it_is_shown(page, showroom):
    showroom.report(plan(101), step(101))
    page.clock.install()
    open_running_job(page, showroom)

    set_hidden(page, True)
    with page.expect_event("requestfailed", lambda sent: "/stream" in sent.url):
        page.clock.fast_forward(20_000)
    showroom.report(step(102), line("Said while hidden."))
    expect(page.locator("#connection")).to_be_empty()
    set_hidden(page, False)

    expect_chart(page, "steps 1 to 102:")
    expect(page.get_by_text("Said while hidden.")).to_have_count(1)


def test_compare_refreshes_a_running_job_and_keeps_the_focus_and_a_hidden_curve(page, showroom):
    showroom.report(plan(101), step(101))
    page.clock.install()
    page.goto(f"/jobs/compare?job={showroom.ids['running']}&job={showroom.ids['succeeded']}")
    expect_chart(page, "to 101:")
    switch = page.get_by_label("Show the curves of B")
    switch.uncheck()

    showroom.report(step(102))
    page.clock.fast_forward(20_000)

    expect_chart(page, "to 102:")
    expect(page.locator("[data-live]")).to_contain_text("102 / 200")
    expect(switch).not_to_be_checked()
    expect(switch).to_be_focused()
    expect(page.locator("#charts .tone-1")).to_have_count(0)
