"""Says which aggregator a job uses."""

from fedstride.common.job.schema import Job
from fedstride.coordinator.aggregation.aggregator import Aggregator, Updates
from fedstride.coordinator.aggregation.masked import MaskedMean
from fedstride.coordinator.aggregation.mean import Mean
from fedstride.coordinator.aggregation.robust import Median, Robust, TrimmedMean

ROBUST: dict[str, type[Robust]] = {"mean": Robust, "median": Median, "trimmed-mean": TrimmedMean}
"""By the value of algorithm.aggregate."""


def aggregator_for(job: Job, updates: Updates) -> Aggregator:
    if job.privacy.secure_aggregation:
        return MaskedMean(job, updates)
    kind = ROBUST[job.algorithm.aggregate] if job.algorithm.is_robust else Mean
    return kind(job, updates)
