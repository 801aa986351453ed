"""The page as Chromium shows it."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.report.page import write_report
from tests.support.records import record

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
MARKUP = "</script></title><b id=\"made\" x='{{ 1 }}'>&amp;|"
RED = {"light": "rgb(207, 38, 55)", "dark": "rgb(255, 112, 124)"}


@pytest.fixture(scope="module")
def tab():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE).new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a report, which must raise no error and request nothing but itself."""
    out, events = tmp_path / "report.html", []
    listeners = {
        "request": lambda request: events.append(request.url),
        "console": lambda message: events.append(message.text),
        "pageerror": lambda error: events.append(error.message),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(*states, width=1200):
        write_report([state.path for state in states], out)
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto(out.as_uri())
        return tab

    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert set(events) == {out.as_uri()}


def three_sites(folder, worst="lyon", metric="loss", reason="NaN", **job):
    """`worst` scores 0.4 beside 0.8 and 0.9, takes 5 s beside 1 s, and is refused in round 2."""
    answers = {"basel": (0.8, 1), "graz": (0.9, 1), worst: (0.4, 5)}
    sites = {
        name: {"seconds": seconds, "test": {"accuracy": accuracy, metric: 1}}
        for name, (accuracy, seconds) in answers.items()
    }
    rounds = [
        {"workers": [*answers], "test": {"accuracy": accuracy, metric: loss}, "sites": sites}
        for accuracy, loss in [(0.3, 4), (0.5, 3), (0.75, 2), (0.7, 1)]
    ]
    rounds[1] |= {"workers": ["basel", "graz"], "rejected": {worst: reason}}
    return record(folder, rounds, **job)


def words(locator):
    return " ".join(locator.inner_text().split())


def test_runs_stand_side_by_side_with_what_differs(show, tmp_path):
    private = [{"test": {"accuracy": 0.5}, "epsilon": 2.5, "sites": {"a": {"seconds": 1}}}]
    page = show(
        three_sites(tmp_path / "plain", seed=1), record(tmp_path / "private", private, seed=2)
    )
    left, right = page.locator("#runs article").all()
    assert words(left) == (
        "plain done 70.0% test accuracy best 75.0%, at round 3 rounds time bytes "
        "in all 4 8 s 16 kB to reach 50.0% 2 4 s 8 kB Worst site: lyon, 40.0% rounds 4 seed 1"
    )
    assert "Privacy spent: ε = 2.5" in words(right)
    assert left.bounding_box()["y"] == right.bounding_box()["y"]


def test_tabs_choose_the_metric_and_pointing_reads_a_round(show, tmp_path):
    page = show(three_sites(tmp_path / "run"))
    page.click("#quality label:text('test loss')")
    plots, readout = page.locator("#quality svg:visible"), page.locator("output:visible")
    assert plots.count() == 3 and words(readout) == "1 at round 4, 8 s, 16 kB"
    plots.nth(1).hover()  # its middle, at 4 of 8 s
    assert words(readout) == "3 at round 2, 4 s, 8 kB"
    dot = plots.nth(2).locator("path").evaluate("dot => [dot.getBBox().x, dot.getBBox().y]")
    assert dot == pytest.approx([50, 33.3])  # 3 is a third of the way down from 4 to 1
    page.mouse.move(0, 0)
    assert words(readout) == "1 at round 4, 8 s, 16 kB"


@pytest.mark.parametrize("scheme", RED)
def test_a_site_in_trouble_stands_out(show, tmp_path, scheme):
    page = show(three_sites(tmp_path / "run"))
    page.emulate_media(color_scheme=scheme)
    assert page.locator("#sites tr:visible > th[title]").all_inner_texts() == [
        "lyon",
        "basel",
        "graz",
    ]
    bars = page.locator("#sites .track i:visible")
    colours = bars.evaluate_all("bars => bars.map(bar => getComputedStyle(bar).backgroundColor)")
    assert [colour == RED[scheme] for colour in colours] == [True, False, False]
    lyon, basel, _ = (bar.bounding_box()["width"] for bar in bars.all())
    assert basel == pytest.approx(2 * lyon, abs=1)
    assert words(page.locator("#attendance tr").nth(1)) == "lyon 3 4 · 1 5 s"
    assert words(page.locator(".refusals")) == "NaN 1 update from lyon, in round 2"


def test_names_and_reasons_stay_text_and_fit_a_phone(show, tmp_path):
    long = MARKUP + "\u202e\n" + "W" * 60
    shown = MARKUP + "\\u202e\\n" + "W" * 60
    state = three_sites(
        tmp_path / "<b id=made>", long, long, long, error=long, options={long: long}
    )
    page = show(state, three_sites(tmp_path / "other"), width=320)
    assert page.locator("#made").count() == 0
    assert page.title().startswith("<b id=made>, other")
    for place in (".alert", ".reason", "#attendance tr:nth-child(2) th"):
        assert page.locator(place).first.text_content() == shown
    assert f"test {shown}" in page.locator("#quality label").all_text_contents()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    cards = "[...document.querySelectorAll('.card')]"
    assert page.evaluate(f"{cards}.every(card => card.scrollWidth <= card.clientWidth)")


def test_runs_with_nothing_to_draw_say_so(show, tmp_path):
    (unstarted := CoordinatorFolder(tmp_path / "unstarted")).create()
    failed = record(tmp_path / "failed", [], error="every site is empty")
    page = show(unstarted, failed, record(tmp_path / "unscored", [{}]))
    assert [words(card) for card in page.locator("#runs article").all()] == [
        "unstarted stopped No round has been recorded.",
        "failed failed No round has been recorded. every site is empty rounds 0",
        "unscored done No score. rounds time bytes in all 1 2 s 4 kB rounds 1",
    ]
    assert page.locator("svg").count() == 0
