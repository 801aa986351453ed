"""Refuses settings that cannot work together, or that do nothing beside the others.

Each aggregator, update filter or other feature says what it needs, and what it rules out for the
rest. The combinations that are refused follow from that.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fedstride.common import limits

if TYPE_CHECKING:
    from fedstride.common.job.schema import Job

MASKS, PER_SITE, CAP = "privacy.secure_aggregation", "privacy.per_site", "algorithm.max_share"

# What a feature can need.
SINGLE_UPDATES = "the single updates"
WHOLE_UPDATES = "each update in full for its control"
PLAIN_NUMBERS = "the numbers as they are"
MEAN = "a plain mean"
FIXED_SHARES = "shares that follow the sites' sizes"
SEVERAL = "two or more updates in every round"
FEW = f"at most {limits.MASKED_WORKERS} workers a round"
KNOWN_SIZE = "rounds of a known size"
TASK = "a loop that the worker itself runs"
STEPS = "each site's number of steps"
RATE = "a learning rate"
STEADY_RATE = "one learning rate for every step"
BATCH_GRADIENT = "a batch's own gradient"
BATCHES = "batches of a fixed size"
OVERFLOWS = "to skip the steps that overflow"
SITE_SCORES = "the sites' scores"
PLAIN_TRAINING = "to train with no noise"
OWN_MODELS = "to send each site's own model to the others"
FEW_SITES = f"at most {limits.CROSS_SITES} sites"
ALL_MASKED = f"at most {limits.MASKED_WORKERS} sites"
TRAINING = "rounds of training"
ONE_START = "a round's updates to start from the same global"
KNOWN_STEPS = "each site's steps to be known beforehand"

# What a feature can need of each worker's version. A change to one's meaning takes a new name.
WORKER_FEATURES = (
    SITE_STATE := "site-state",
    SECURE_SUM := "secure-sum",
    DP_SGD := "dp-sgd",
    NAMED_SUMS := "named-sums",
    SKETCHES := "sketches",
    TALLIES := "tallies",
    PERSONAL := "personal-tensors",
    OWN_TRAINING := "own-training",
    ANALYSIS := "analysis",
    TIMED_STEPS := "timed-steps",
    TURNS := "asynchronous-rounds",
    STANDING := "standing",
)


class Feature(NamedTuple):
    name: str
    is_used: Callable[[Job], object]
    needs: Sequence[str] = ()
    rules_out: Mapping[str, str] = {}
    """Each need that it cannot meet, with the reason."""
    worker_feature: str = ""


FEATURES = [
    Feature(
        MASKS,
        lambda job: job.privacy.secure_aggregation,
        [FIXED_SHARES, SEVERAL, FEW, ONE_START],
        {
            SINGLE_UPDATES: "which masks hide",
            PLAIN_NUMBERS: "and masked numbers do not compress",
            OWN_MODELS: "which tells more than the updates that masks hide",
        },
        SECURE_SUM,
    ),
    Feature(
        PER_SITE,
        lambda job: job.privacy.per_site,
        [MEAN, TRAINING, ONE_START],
        {
            WHOLE_UPDATES: "and no noise covers that",
            SITE_SCORES: "which are withheld",
            STEPS: "which is withheld",
        },
    ),
    Feature(
        "privacy.per_example",
        lambda job: job.privacy.per_example,
        [TASK, TRAINING, ONE_START, KNOWN_STEPS],
        {
            SITE_SCORES: "which are withheld",
            PLAIN_TRAINING: "and every step here is noised",
            STEPS: "which is withheld",
            BATCH_GRADIENT: "and privacy.per_example.clip bounds each example's already",
            BATCHES: "and these are drawn; raise local.batch_size, which takes no more memory",
            OVERFLOWS: 'which would tell of the examples; use "bfloat16"',
        },
        DP_SGD,
    ),
    Feature(
        "a median, trimmed mean or norm bound",
        lambda job: job.algorithm.is_robust,
        [SINGLE_UPDATES, ONE_START],
        {
            MEAN: "since its noise is sized for a mean, and its clip is a norm bound already",
            WHOLE_UPDATES: "which a bad site would reach unchecked",
        },
    ),
    Feature(
        CAP,
        lambda job: job.algorithm.max_share,
        [ONE_START],
        rules_out={
            FIXED_SHARES: "or a dropout would change the shares, and two sums could be told apart",
            WHOLE_UPDATES: "which a large site would reach unchecked",
        },
    ),
    Feature(
        "transport.compression",
        lambda job: job.transport.compression != "none",
        [PLAIN_NUMBERS, ONE_START],
        worker_feature=SITE_STATE,
    ),
    Feature("local.steps", lambda job: job.local.steps, worker_feature=SITE_STATE),
    Feature(
        "local.keep_optimizer", lambda job: job.local.keep_optimizer, worker_feature=SITE_STATE
    ),
    Feature(
        "local.seconds",
        lambda job: job.local.seconds,
        [STEPS],
        {
            KNOWN_STEPS: "and these depend on the time",
            FIXED_SHARES: "and these follow their steps too",
        },
        worker_feature=TIMED_STEPS,
    ),
    Feature(
        "workers.buffer",
        lambda job: job.workers.buffer,
        rules_out={ONE_START: "and here each site goes at its own pace"},
        worker_feature=TURNS,
    ),
    Feature("algorithm.beta", lambda job: job.algorithm.beta is not None, [KNOWN_STEPS]),
    Feature(
        "an algorithm with a step or a state of the coordinator's",
        lambda job: job.algorithm.name not in ("stride-plus", "stride", "fedavg", "fedprox"),
        [ONE_START],
    ),
    Feature(
        "workers.per_round, quorum or deadline",
        lambda job: job.workers.per_round or job.workers.quorum or job.workers.deadline,
        [ONE_START],
    ),
    Feature("local.clip", lambda job: job.local.clip, [BATCH_GRADIENT]),
    Feature("local.accumulate", lambda job: job.local.accumulate > 1, [BATCHES]),
    Feature(
        'local.precision = "float16"',
        lambda job: job.local.precision == "float16",
        [OVERFLOWS],
        worker_feature=SITE_STATE,
    ),
    Feature(
        "local.schedule or local.warmup",
        lambda job: job.local.is_scheduled,
        rules_out={STEADY_RATE: "to infer a site's gradient from its move"},
    ),
    Feature(
        "scaffold",
        lambda job: job.algorithm.name == "scaffold",
        [SINGLE_UPDATES, WHOLE_UPDATES, STEPS, RATE, STEADY_RATE],
        worker_feature=SITE_STATE,
    ),
    Feature(
        "stride-plus", lambda job: job.algorithm.name == "stride-plus", worker_feature=SKETCHES
    ),
    Feature("scores", lambda job: job.scores, worker_feature=TALLIES),
    Feature(
        f"scores under {MASKS}",
        lambda job: job.scores and job.privacy.secure_aggregation,
        [ALL_MASKED],
    ),
    Feature(
        "local.personal",
        lambda job: job.local.personal,
        rules_out={OWN_MODELS: "and personal tensors never leave their site"},
        worker_feature=PERSONAL,
    ),
    Feature("local.finetune", lambda job: job.local.finetune, [PLAIN_TRAINING], {}, OWN_TRAINING),
    Feature(
        "local.baseline", lambda job: job.local.baseline, [SITE_SCORES, TRAINING], {}, OWN_TRAINING
    ),
    Feature("local.cross_site", lambda job: job.local.cross_site, [OWN_MODELS, FEW_SITES]),
    Feature("workers.quorum", lambda job: job.workers.quorum, [KNOWN_SIZE]),
    Feature(
        f"{PER_SITE} with workers.per_round",
        lambda job: job.privacy.per_site and job.workers.are_sampled,
        rules_out={
            SEVERAL: "and the secret draw may choose too few to open a sum",
            KNOWN_SIZE: "and the secret draw chooses any number of sites",
        },
    ),
    Feature(
        "a round or quorum of 1",
        lambda job: 1 in (job.workers.chosen, job.workers.quorum),
        rules_out={SEVERAL: "since a sum of one hides nothing"},
    ),
    Feature(
        f"over {limits.MASKED_WORKERS} workers a round",
        lambda job: job.workers.chosen > limits.MASKED_WORKERS,
        rules_out={FEW: "since each has a mask for every other; set workers.per_round"},
    ),
    Feature(
        f"over {limits.MASKED_WORKERS} sites",
        lambda job: job.workers.count > limits.MASKED_WORKERS,
        rules_out={ALL_MASKED: "since all of them join one masked sum"},
    ),
    Feature(
        f"over {limits.CROSS_SITES} sites",
        lambda job: job.workers.count > limits.CROSS_SITES,
        rules_out={FEW_SITES: "since each scores the model of every other"},
    ),
    Feature("weights", lambda job: not job.task, rules_out={TASK: "so name a task"}),
    Feature("rounds = 0", lambda job: not job.rounds, rules_out={TRAINING: "and there are none"}),
    Feature("local.lr = 0", lambda job: not job.local.lr, rules_out={RATE: "to divide by"}),
]


def worker_features(job: Job) -> dict[str, str]:
    """Each feature that the job needs of its workers, with a setting that needs it."""
    return {f.worker_feature: f.name for f in FEATURES if f.worker_feature and f.is_used(job)}


def refuse_conflicts(job: Job) -> None:
    algorithm, chosen = job.algorithm, job.workers.chosen
    used = [feature for feature in FEATURES if feature.is_used(job)]
    for name, need in ((feature.name, need) for feature in used for need in feature.needs):
        for other in used:
            if reason := other.rules_out.get(need):
                raise ValueError(
                    f"{name} cannot be combined with {other.name}: it needs {need}, {reason}"
                )
    if (algorithm.max_share or 1) * chosen < 1 - 1e-9:
        raise ValueError(
            f"{CAP} must be at least 1/{chosen} with {chosen} workers a round, or their shares "
            "could not add up to 1"
        )
    if job.local.cross_site and not job.local.baseline:
        raise ValueError("local.cross_site needs local.baseline = true, whose models it compares")
    if job.local.warmup and job.local.warmup >= job.rounds:
        raise ValueError(
            f"local.warmup counts rounds, not steps, and must be below rounds, {job.rounds}"
        )


def refuse_idle_keys(job: Job) -> None:
    """For a job as a user wrote it. One that was stored holds every key, with defaults."""
    algorithm, privacy = job.algorithm, job.privacy
    scripts = "in a job that names weights and no task, since each site's script runs its own loop"
    of_the_loop = "epochs", "steps", "seconds", "batch_size", "clip", "accumulate", "precision"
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
        *((f"local.{key}", not job.task, scripts) for key in (*of_the_loop, "keep_optimizer")),
        ("workers.data", not job.task, scripts),
        *(
            (f"algorithm.{key}", True, "beside the option of that name")
            for key in algorithm.given().keys() & algorithm.options.keys()
        ),
    ]
    for key, applies, reason in idle:
        section, _, name = key.partition(".")
        if applies and name in getattr(job, section).model_fields_set:
            raise ValueError(f"{key} does nothing {reason}; remove it, or set {key}=default")
