"""Which way a metric improves, by the whole words of its name."""

import re

_DECISIVE = {"loss", "losses", "error", "errors", "err"}  # so that dice_loss is better lower
_LOWER = {
    *("mse", "rmse", "msle", "rmsle", "mae", "mape", "smape", "nll", "perplexity", "ppl"),
    *("wer", "cer", "brier", "ece", "fid", "hausdorff", "logloss"),
}
_HIGHER = {
    *("accuracy", "acc", "f1", "auc", "auroc", "auprc", "precision", "recall", "sensitivity"),
    *("specificity", "dice", "iou", "miou", "jaccard", "r2", "mcc", "kappa", "map", "ndcg"),
    *("psnr", "ssim", "bleu", "rouge"),
    *("ap", "aucroc", "rocauc", "aupr", "prauc", "tpr", "tnr", "ppv", "dsc", "f1score", "rsquared"),
}
_REVERSING = {"neg", "negative", "minus", "inverse", "inv"}


def words_of(name: str) -> list[str]:
    """The name's words in lower case."""
    spaced = re.sub(r"([a-z]{2})([A-Z])", r"\1 \2", name)  # valLoss, but not mIoU
    return re.findall(r"[a-z0-9]+", spaced.lower().replace("²", "2"))


def direction(name: str) -> int | None:
    """1 if higher is better, -1 if lower is, and None if the name does not say."""
    joined = "_".join(words_of(name))
    words = set(re.sub(r"(?<![a-z0-9])r_squared", "r2", joined).split("_"))
    if words & _REVERSING:
        return None
    if words & _DECISIVE or joined == "calibration":
        return -1
    return bool(words & _HIGHER) - bool(words & _LOWER) or None
