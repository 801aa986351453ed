"""The names of pooled scores, and the metric names that cannot be a mean of batches."""

from collections.abc import Iterable

from fedstride.common.metrics import words_of

RANKING = ("auroc", "average_precision")
PROBABILITY = ("brier", "calibration")
DECISION = (
    *("accuracy", "balanced_accuracy", "f1", "precision", "recall", "specificity"),
    *("confusion_matrix", "dice", "iou"),
)
REGRESSION = ("rmse", "mae", "mse", "r2")
SCORES = (*RANKING, *DECISION, *PROBABILITY, *REGRESSION)

ALIASES = {
    **dict.fromkeys(("auc", "roc_auc", "auc_roc", "rocauc", "aucroc"), "auroc"),
    **dict.fromkeys(("ap", "auprc", "aupr", "pr_auc", "auc_pr", "prauc"), "average_precision"),
    **dict.fromkeys(("f1_score", "f1score", "macro_f1", "f1_macro"), "f1"),
    **dict.fromkeys(("sensitivity", "tpr"), "recall"),
    **dict.fromkeys(("dice_score", "dsc"), "dice"),
    **dict.fromkeys(("jaccard", "jaccard_index", "miou"), "iou"),
    **dict.fromkeys(("ece", "calibration_error", "expected_calibration_error"), "calibration"),
    **dict.fromkeys(("r2_score", "r_squared", "rsquared"), "r2"),
    "acc": "accuracy",
    "balanced_acc": "balanced_accuracy",
    "ppv": "precision",
    "tnr": "specificity",
    "confusion": "confusion_matrix",
    "brier_score": "brier",
    "root_mean_squared_error": "rmse",
    "mean_absolute_error": "mae",
    "mean_squared_error": "mse",
}

_MEANS_OF_EXAMPLES = {"accuracy", "brier", "dice", "iou", "mae", "mse"}
_SPELLINGS = {name: name for name in SCORES} | ALIASES
_POOLED_ONLY = sorted(
    (spelling for spelling, score in _SPELLINGS.items() if score not in _MEANS_OF_EXAMPLES),
    key=lambda spelling: -spelling.count("_"),  # so that pr_auc is found before auc
)
_NOT_BUILT_IN = (
    *("mcc", "matthews", "kappa", "qwk", "c_index", "cindex", "concordance", "npv", "rmsle"),
    *("pearson", "pearsonr", "spearman", "spearmanr", "fbeta", "f2", "explained_variance"),
)
_AVERAGED = ("loss", "losses", "per_example", "per_image", "site_mean", "at")


def canonical(name: str) -> str:
    """The score that a checked name stands for."""
    return ALIASES.get(name, name)


def any_of(names: Iterable[str], scores: Iterable[str]) -> bool:
    """Whether any of the checked names stands for one of `scores`."""
    return not {canonical(name) for name in names}.isdisjoint(scores)


def check_scores(names: list[str]) -> list[str]:
    """The names in their plain spelling, without repeats. Aliases stay as they are."""
    plain = ["_".join(name.lower().replace("²", "2").replace("-", " ").split()) for name in names]
    for given, name in zip(names, plain, strict=True):
        if name not in _SPELLINGS:
            raise ValueError(f"scores accepts {', '.join(SCORES)}, but not {given!r}")
    regression = [name for name in plain if canonical(name) in REGRESSION]
    classes = [name for name in plain if canonical(name) not in REGRESSION]
    if regression and classes:
        raise ValueError(
            "scores accepts class scores or regression scores, "
            f"but not both {classes[0]} and {regression[0]}"
        )
    return list(dict.fromkeys(plain))


def cannot_be_averaged(name: str) -> str | None:
    """The remedy for a metrics() name that no mean of batches can give, or else None."""
    words = f"_{'_'.join(words_of(name))}_"
    if "@" in name or any(f"_{phrase}_" in words for phrase in _AVERAGED):
        return None
    for spelling in _POOLED_ONLY:
        if f"_{spelling}_" in words:
            return f'set scores = ["{canonical(spelling)}"] in the job, and remove it'
    if any(f"_{phrase}_" in words for phrase in _NOT_BUILT_IN):
        return "give it as a torchmetrics object of the task, and remove it"
    return None
