"""Settings that are each sound, and cannot work together, or do nothing beside the others."""

from typing import TYPE_CHECKING

from fedstride.common import limits

if TYPE_CHECKING:
    from fedstride.common.job.schema import Job

MASKS, PER_SITE = "privacy.secure_aggregation", "privacy.per_site"
PER_EXAMPLE, COMPRESSION = "privacy.per_example", "transport.compression"
ROBUST = "a median, trimmed mean or norm bound"
ALONE, CROWD = "a round or quorum of 1", f"over {limits.MASKED_WORKERS} workers a round"
SAMPLED = "privacy.per_site with workers.per_round"
CAP = "algorithm.max_share"

CONFLICTS = [
    (MASKS, ROBUST, "those need the single updates, which masks hide"),
    (MASKS, CAP, "a dropout would change the shares, and two sums could be told apart"),
    (MASKS, COMPRESSION, "masked numbers do not compress"),
    (MASKS, ALONE, "a sum of one hides nothing"),
    (MASKS, CROWD, "each needs a mask for every other; set workers.per_round"),
    (MASKS, SAMPLED, "the secret draw may choose too few to open a sum"),
    (PER_SITE, ROBUST, "its noise is sized for a mean, and its clip is a norm bound already"),
    (SAMPLED, "workers.quorum", "the secret draw chooses any number of sites"),
    (PER_EXAMPLE, "weights", "the worker itself must run the loop, so name a task"),
    ("scaffold", MASKS, "its control is made from the single updates, which masks hide"),
    ("scaffold", PER_SITE, "no noise covers its control"),
    ("scaffold", PER_EXAMPLE, "it needs each site's number of steps, which is withheld"),
    ("scaffold", ROBUST, "a bad site would reach its control in full"),
    ("scaffold", CAP, "a large site would reach its control in full"),
    ("scaffold", "local.lr = 0", "it divides by that rate"),
]


def refuse_conflicts(job: "Job") -> None:
    algorithm, privacy, workers = job.algorithm, job.privacy, job.workers
    chosen = workers.chosen
    has = {
        MASKS: privacy.secure_aggregation,
        PER_SITE: privacy.per_site,
        PER_EXAMPLE: privacy.per_example,
        COMPRESSION: job.transport.compression != "none",
        ROBUST: algorithm.is_robust,
        ALONE: 1 in (chosen, workers.quorum),
        CROWD: chosen > limits.MASKED_WORKERS,
        SAMPLED: privacy.per_site and chosen < workers.count,
        CAP: algorithm.max_share,
        "local.lr = 0": not job.local.lr,
        "scaffold": algorithm.name == "scaffold",
        "weights": job.weights,
        "workers.quorum": workers.quorum,
    }
    for first, second, reason in CONFLICTS:
        if has[first] and has[second]:
            raise ValueError(f"{first} cannot be combined with {second}: {reason}")
    if (algorithm.max_share or 1) * chosen < 1 - 1e-9:
        raise ValueError(
            f"{CAP} must be at least 1/{chosen} with {chosen} workers a round, or their shares "
            "could not add up to 1"
        )


def refuse_idle_keys(job: "Job") -> None:
    """For a job as a user wrote it. One that was stored or sent holds every key, with defaults."""
    algorithm, privacy = job.algorithm, job.privacy
    scripts = "in a job that names weights, since each site's script runs its own loop"
    idle = [
        ("privacy.range", not privacy.secure_aggregation, f"without {MASKS}"),
        ("privacy.range", privacy.per_site, f"with {PER_SITE}, whose clip bounds each move"),
        (
            "algorithm.momentum",
            algorithm.name == "stride" and algorithm.beta is not None,
            "beside algorithm.beta, which takes its place",
        ),
        (CAP, algorithm.aggregate != "mean", f"with a {algorithm.aggregate}, which has no shares"),
        (CAP, privacy.is_differential, "under differential privacy, where all sites weigh alike"),
        ("stop.min_change", not job.stop.patience, "without stop.patience"),
        *((f"local.{key}", job.weights, scripts) for key in ("epochs", "steps", "batch_size")),
        ("workers.data", job.weights, scripts),
        *(
            (f"algorithm.{key}", True, "beside the option of that name")
            for key in algorithm.given().keys() & algorithm.options.keys()
        ),
    ]
    for key, applies, reason in idle:
        section, _, name = key.partition(".")
        if applies and name in getattr(job, section).model_fields_set:
            raise ValueError(f"{key} does nothing {reason}; remove it, or set {key}=default")
