"""The page as Chromium shows it."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.report.page import write_report
from tests.support import exact
from tests.support.records import record
from tests.support.studies import study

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
        "plain done 70.0% test accuracy best 75.0%, at round 3 "
        "Accuracy alone does not show skill: the share of the larger class is unknown, "
        "and the job's scores = [...] gives it. rounds time bytes "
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


def rows(locator):
    return [words(row) for row in locator.locator("tr").all()]


def test_a_study_leads_with_its_pooled_score(show, tmp_path):
    page = show(study(tmp_path / "run"))
    assert words(page.locator("main .card").first).startswith(
        "0.850 pooled test AUROC 95% interval 0.800 to 0.900 The published model, of round 1, on "
        "100 test examples at 2 of 3 sites. Higher is better. Federated 0.850 0.800 to 0.900 "
        "Training alone 0.700 Fine-tuned 0.880 0.5 0.6 0.7 0.8 0.9 No skill 0.500"
    )
    track, bar = (page.locator(f".lead {x}").first.bounding_box() for x in (".range", ".bar"))
    assert bar["x"] - track["x"] == pytest.approx(0.75 * track["width"], abs=1)  # 0.8 in 0.5 to 0.9
    assert rows(page.locator(".all-scores"))[1:] == [
        "AUROC 0.850 0.800 to 0.900 0.700 0.880 0.500",
        "RMSE 0.300 0.400",
        "accuracy* 85.0% 80.0%",
    ]
    assert rows(page.locator(".each-site"))[1:3] == [
        "lyon 40 examples 0.750 0.650 to 0.850 0.800 -0.050 lost\N{DAGGER}",
        "graz 60 examples 0.900 0.850 to 0.950 0.600 +0.300 gained",
    ]
    assert "1 of 2 sites gained and 1 lost: lyon." in words(page.locator(".each-site"))
    assert rows(page.locator(".cross-site"))[1:] == [
        "trained at graz lyon",
        "graz 0.600 0.550",
        "lyon 0.650 0.800",
        "federated 0.900 0.750",
    ]
    assert rows(page.locator(".confusion"))[2:] == ["0 70 87.5% 10 12.5%", "1 5 25.0% 15 75.0%"]


def test_pooled_scores_of_several_runs_share_an_axis(show, tmp_path):
    other = study(tmp_path / "b", rounds=0, scores={"test": {"auroc": 0.82}})
    page = show(three_sites(tmp_path / "old"), study(tmp_path / "a"), other)
    assert [words(each) for each in page.locator("#compared .ranges p").all()] == [
        "a round 1, on 100 test examples at 2 of 3 sites 0.850 0.800 to 0.900",
        "b round 0, on 100 test examples at 2 of 3 sites 0.820 0.800 to 0.900",
    ]
    page.click("#results label:text-is('b')")
    assert words(page.locator(".lead:visible strong")) == "0.820"


def test_a_study_of_many_classes_and_odd_names_fits_a_phone(show, tmp_path):
    counts = [[9 * (i == j) + (j == 7) * i for j in range(100)] for i in range(100)]
    page = show(study(tmp_path / "run", site=MARKUP + "W" * 60, confusion=counts), width=375)
    assert page.locator("#made").count() == 0
    assert page.locator(".each-site .site").first.text_content() == MARKUP + "W" * 60
    assert rows(page.locator(".mistakes"))[1] == "99 taken for 7 99 91.7%"
    boxes = "[document.documentElement, ...document.querySelectorAll('.card, .scroll')]"
    assert page.evaluate(f"{boxes}.every(box => box.scrollWidth <= box.clientWidth)")


def test_an_exact_model_and_its_data_fit_a_phone(show, tmp_path):
    table = exact.patients().rename(columns={"age": MARKUP})
    table.loc[table.site == 0, MARKUP] *= 12
    table["seen"] = [f"2020-03-{day % 21 + 1:02}" for day in table.index]
    table.loc[[0, 1, 2, *range(300, 312)], "stage"] = "IV"
    table.loc[[3, 4], "stage"] = "Secret"
    sample = {"columns": {"stage": {"categories": ["I", "Secret"]}}}
    state = record(tmp_path / "run", [], options=sample, local={"lr": 0.1})
    options = {"use": [MARKUP, "stage", "seen"], "corrections": {MARKUP: {"differs": True}}}
    results, _ = exact.fit(state.path, table, "cox", **options)
    page = show(state, width=375)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert f"{results['c_index']:.3f} C-index" in words(page.locator("#analysis"))
    assert page.locator(".forest .dot").count() == 5 and page.locator(".survival g").count() == 4
    assert words(page.locator(".table-one tr", has_text="IV").first) == (
        "IV ≥ 12 (2.9%) withheld 0 (0.0%) 12 (5.7%)"
    )
    assert "median [IQR] 2020-03-11 [2020-03-06 to 2020-03-16]" in words(page.locator("#data"))
    assert f"{MARKUP} at site-0: it is" in words(page.locator(".flags"))
    assert "Secret" not in page.content() and "local.lr" not in page.content()

    state.fit_results[1].unlink()
    text = words(show(state).locator("main"))
    assert text.startswith("Description of the data done 420 rows 5 columns 3 sites")
    assert "No round" not in text
