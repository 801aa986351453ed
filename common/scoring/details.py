"""What stands beside pooled scores in scores.json."""

from pydantic import BaseModel

type Point = tuple[float, float]


class Details(BaseModel):
    """Each part is there only if the job's scores needed its tallies."""

    examples: int = 0
    intervals: dict[str, Point] = {}
    """The 95% confidence interval of each score that has one."""
    no_skill: dict[str, float] = {}
    """What the best constant prediction would score."""
    by_class: dict[str, list[float | None]] = {}
    """The parts of each score that is a mean over classes, labels or outputs."""
    confusion: list[list[int]] = []
    """A row for each true class, and a column for each predicted one."""
    roc: list[Point] = []
    """The false and the true positive rate."""
    precision_recall: list[Point] = []
    """The recall and the precision."""
    calibration: list[tuple[float, float, int]] = []
    """For each bin: the mean predicted probability, the share that came true, and the count."""
