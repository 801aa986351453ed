"""Arrays go down with the global, and sums come back with the updates, by every route."""

import signal

import pytest

import fedstride
from tests.support import points, summing
from tests.support.faults import die
from tests.support.scripts import Point, climber, start, weights_job

NAME = f"{summing.__file__}:Recentre"
MASKED = {"privacy": {"secure_aggregation": True}}
# Sites of 1 and 3 examples go half of the way to 4 and 8. Round 1 ends at 2 and 4, whose mean
# square is (4 + 3 * 16) / 4 = 13. From there round 2 ends at 8.5 and 10.5, whose mean is 10.
BY_HAND = 10


def job(fed, sections=None, count=2, **options):
    algorithm = {"name": NAME} | {f"options.{key}": value for key, value in options.items()}
    sections = {"local": {"lr": 0.5}, "options": {"sizes": [1, 3]}} | (sections or {})
    fed.job("Line", 2, count, algorithm=algorithm | sections.pop("algorithm", {}), **sections)
    return fed


def worker(fed, index, **options):
    return fed.worker(f"site-{index}", "--algorithm", NAME, **options)


@pytest.mark.parametrize("command", ["run", "simulate"])
@pytest.mark.parametrize("sections", [{}, MASKED, {"transport": {"compression": "int8"}}])
def test_two_rounds_by_hand(fed, command, sections):
    getattr(job(fed, sections, ballast=summing.BALLAST), command)().succeeds()
    assert fed.model()["w"].item() == pytest.approx(BY_HAND, abs=1e-6)


@pytest.mark.parametrize("sections", [{}, MASKED])
def test_a_crash_of_either_side_changes_nothing(fed, sections):
    doomed = job(fed, sections).coordinator(setup=die(points.after_commit, 1))
    first, other = worker(fed, 0, setup=die(points.before_upload, 2)), worker(fed, 1)
    assert doomed.wait() == -signal.SIGKILL
    coordinator = fed.coordinator()
    assert first.wait() == -signal.SIGKILL
    for process in (worker(fed, 0), other, coordinator):
        process.succeeds()
    assert fed.model()["w"].item() == pytest.approx(BY_HAND, abs=1e-12)


def test_a_site_that_drops_out_of_a_secure_sum_loses_its_share(fed):
    sites = {"options": {"targets": [4, 8, 6], "sizes": [1, 3, 4]}}
    coordinator = job(
        fed, MASKED | sites | {"workers": {"quorum": 2, "lease": 1.5}}, 3
    ).coordinator()
    others = [worker(fed, 0), worker(fed, 1)]
    assert worker(fed, 2, setup=die(points.before_masking)).wait() == -signal.SIGKILL
    for process in (coordinator, *others):
        process.succeeds()
    assert fed.model()["w"].item() == pytest.approx(BY_HAND, abs=1e-12)


def script():
    model, optimizer, step = climber()
    for _ in fedstride.join(model, optimizer, examples=1, steps=1):
        step()


def test_a_joined_script_takes_part(fed):
    # Each round adds 1: to 2, then to 3 ** 2, then to 10 ** 2.
    weights_job(fed, Point(2.0), 3, algorithm={"name": NAME})
    for process in (start(fed, "site-0", script), fed.coordinator()):
        process.succeeds()
    assert fed.model()["w"].item() == 101


@pytest.mark.parametrize(
    ("flaw", "error"),
    [("nan", "the sum tiny holds NaN"), ("shape", "local.sums['tiny'] does not have a name")],
)
def test_a_flawed_sum_is_named(fed, flaw, error):
    job(fed, flaw=flaw).simulate("--processes=1").fails(error)


def test_a_median_asks_for_no_sums(fed):
    run = job(fed, {"algorithm": {"aggregate": "median"}}).simulate("--processes=1")
    assert "the algorithm gets no sums" in run.succeeds().stderr
    assert fed.model()["w"].item() == 4.5  # 3, and then the middle of 3.5 and 5.5
