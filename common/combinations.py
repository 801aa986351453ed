"""Settings that are each sound, and cannot work together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedstride.common import limits

if TYPE_CHECKING:
    from fedstride.common.job import Job


def refuse_conflicts(job: "Job") -> None:
    for applies, first, second, reason in _conflicts(job):
        if applies:
            raise ValueError(f"{first} cannot be combined with {second}: {reason}")


def _conflicts(job: "Job") -> Iterator[tuple[object, str, str, str]]:
    algorithm, privacy, workers = job.algorithm, job.privacy, job.workers
    chosen, is_mean = workers.per_round or workers.count, algorithm.aggregate == "mean"
    robust = "algorithm.norm_bound" if is_mean else f'algorithm.aggregate = "{algorithm.aggregate}"'
    if algorithm.name == "scaffold":
        yield not job.local.lr, "scaffold", "local.lr = 0", "it divides by that rate"
        is_private = privacy.secure_aggregation or privacy.is_differential
        yield is_private, "scaffold", "[privacy]", "its control needs each site's update and steps"
        yield algorithm.is_robust, "scaffold", robust, "a bad site would reach its control in full"
    if algorithm.max_share is not None:
        cap = f"algorithm.max_share = {algorithm.max_share:g}"
        yield (
            algorithm.max_share * chosen < 1 - 1e-9,
            cap,
            f"{chosen} workers a round",
            "the shares must reach 1",
        )
    if privacy.secure_aggregation:
        masks = "privacy.secure_aggregation"
        yield algorithm.is_robust, masks, robust, "that needs the single updates, which masks hide"
        compresses = job.transport.compression != "none"
        yield compresses, masks, "transport.compression", "masked numbers do not compress"
        yield (
            min(chosen, workers.quorum or 2) < 2,
            masks,
            "a round or quorum of 1",
            "a sum of one hides nothing",
        )
        yield (
            chosen > limits.MASKED_WORKERS,
            masks,
            f"over {limits.MASKED_WORKERS} workers a round",
            "each needs a mask for every other; set workers.per_round",
        )
        yield (
            privacy.per_site and chosen < workers.count,
            masks,
            "privacy.per_site and workers.per_round",
            "the secret draw may choose too few to open a sum",
        )
    if privacy.per_site:
        noise = "privacy.per_site"
        yield (
            algorithm.is_robust,
            noise,
            robust,
            "its noise is sized for a mean, within its own clip",
        )
        yield (
            workers.quorum and chosen < workers.count,
            noise,
            "workers.quorum and workers.per_round",
            "the secret draw chooses any number of sites",
        )
    if privacy.per_example:
        yield (
            job.weights,
            "privacy.per_example",
            "weights",
            "the worker must run the loop, so name a task",
        )
