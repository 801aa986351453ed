"""A job gives the model and the metrics that it gave under the release."""

import pytest

from tests.upgrade.jobs import JOBS, named_job, outcome


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_what_it_gave(fed, calm, name):
    fed.upgrade()
    named_job(fed, name).run().succeeds()
    assert outcome(fed) == outcome(calm(name))
