"""The privacy accountant, against published values and another library's."""

import math

import numpy as np
import pytest
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy import stats

from fedstride.common.job.schema import Guarantee
from fedstride.common.privacy import secure_random
from fedstride.common.privacy.accounting import Ledger, Mechanism, calibrate


def test_epsilon_against_published_values():
    # Abadi et al. (2016) give 1.26 for these by the moments accountant. The truth is near 0.95.
    assert 0.94 < Ledger().plus(Mechanism(4, 0.01), 10_000).epsilon(1e-5) < 0.96
    # Four uses at noise 2 are one at noise 1, whose delta is Phi(1/2 - e) - exp(e) Phi(-1/2 - e).
    spent = Ledger().plus(Mechanism(2, 1), 4).epsilon(1e-5)
    delta = stats.norm.cdf(0.5 - spent) - math.exp(spent) * stats.norm.cdf(-0.5 - spent)
    assert delta == pytest.approx(1e-5)


def by_opacus(ledger, kind=PRVAccountant):
    other = kind()
    other.history = [(*mechanism, times) for mechanism, times in ledger.uses]
    return other.get_epsilon(1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(("rate", "times"), [(1, 40), (0.1, 200), (256 / 60_000, 14_000)])
def test_noise_is_just_enough_by_another_accountant(rate, times):
    ledger = Ledger().plus(calibrate(Guarantee(epsilon=3), rate, times), times)
    assert 2.99 < by_opacus(ledger) < 3.011  # it adds 0.01 for its own error
    assert by_opacus(ledger, RDPAccountant) > 3.2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stored_ledger_of_several_mechanisms_adds_up():
    ledger = Ledger.model_validate_json('{"uses": [[[0.9, 0.02], 150], [[6.0, 0.1], 1200]]}')
    assert ledger.epsilon(1e-5) == pytest.approx(by_opacus(ledger) - 0.01, rel=0.003)


@pytest.mark.parametrize(("rate", "times"), [(1e-6, 10**8), (0.5, 4)])
@pytest.mark.parametrize("delta", [1e-15, 1e-5, 0.1])
@pytest.mark.parametrize("epsilon", [0.01, 1000])
def test_every_allowed_guarantee_is_met_and_spent_by_degrees(epsilon, delta, rate, times):
    mechanism = calibrate(Guarantee(epsilon=epsilon, delta=delta), rate, times)
    half, whole = (Ledger().plus(mechanism, each).epsilon(delta) for each in (times // 2, times))
    assert half < whole <= epsilon
    assert whole > 0.9 * epsilon


def test_calibration_stays_where_the_accountant_has_no_doubts(caplog):
    calibrate(Guarantee(epsilon=1), 0.0137, 150)
    assert not caplog.records


def test_a_sample_takes_each_number_by_its_own_toss():
    samples = [secure_random.sample(50, 0.2) for _ in range(4000)]
    counts = np.bincount(np.concatenate(samples).astype(int))
    assert len(counts) == 50
    assert abs(counts - 800).max() < 6 * math.sqrt(4000 * 0.2 * 0.8)
    assert np.var([len(each) for each in samples]) == pytest.approx(50 * 0.2 * 0.8, rel=0.15)
