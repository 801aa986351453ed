"""A fitted regression, as the model that is published and that `predict` applies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from fedstride.common.tensors.dtypes import Array
from fedstride.table.exact.design import Design, Variable
from fedstride.table.options import Correction, Options
from fedstride.table.reading.spelling import tidy


class Regression(BaseModel):
    design: Design
    coefficients: list[float]
    """Of the centred and scaled columns."""
    reading: Options
    """The job's options on how cells are read."""

    @classmethod
    def of(cls, fitted: Mapping[str, Any], options: Options) -> Regression:
        design = Design.model_validate(fitted["design"])
        corrections = {each.name: _correction(each, options) for each in design.predictors}
        reading = Options(header=options.header, corrections=corrections)
        return cls(design=design, coefficients=fitted["coefficients"], reading=reading)

    @classmethod
    def stored_in(cls, tensors: Mapping[str, Tensor]) -> Regression | None:
        text = tensors.get("regression_json")
        return None if text is None else cls.model_validate_json(text.numpy().tobytes())

    def predictions(self, typed: Sequence[Array]) -> dict[str, Array]:
        """New columns, from the predictors' typed ones. A row with a gap gets gaps."""
        design, label, key = self.design, self.design.label, self.reading.category_key
        values = [each.encode(x, key) for each, x in zip(design.predictors, typed, strict=True)]
        is_complete = ~np.any([np.isnan(each) for each in values], axis=0)
        eta = np.full(len(is_complete), np.nan)
        complete = [each[is_complete] for each in values]
        eta[is_complete] = design.linear_predictor(complete, np.array(self.coefficients))
        name = f"predicted_{label.name}"
        if design.family == "linear":
            return {name: label.centre + label.scale * eta}
        with np.errstate(over="ignore"):
            ratio, inverse = np.exp(eta), np.exp(-eta)
        if design.family != "logistic":
            return {"relative_hazard" if design.family == "cox" else name: ratio}
        classes = [int(x) if label.kind == "number" else x for x in label.levels]
        return {
            name: np.array([*classes, None], object)[np.where(is_complete, eta > 0, 2)],
            f"probability_{classes[0]}": 1 / (1 + ratio),
            f"probability_{classes[1]}": 1 / (1 + inverse),
        }


class RegressionModule(nn.Module):
    """Carries the regression as text, in full precision. Its layer scores the held-out rows."""

    def __init__(self, regression: Regression) -> None:
        super().__init__()
        self.scaled = nn.Parameter(torch.tensor(regression.coefficients))
        text = regression.model_dump_json(exclude_defaults=True).encode()
        tensor = torch.frombuffer(bytearray(text), dtype=torch.uint8).clone()
        self.regression_json = nn.Parameter(tensor, requires_grad=False)

    def forward(self, matrix: Tensor) -> Tensor:
        return matrix @ self.scaled


def _correction(variable: Variable, options: Options) -> Correction:
    """The job's correction of a column, without the categories that are no level of the model."""
    given, key = options.correction(variable.name), options.category_key
    levels, spellings = (
        set(map(key, variable.levels)),
        given.column.spellings if given.column else [],
    )
    categories = [each for each in spellings if key(tidy(each[0])) in levels] or None
    kept = {"kind": variable.kind, "categories": categories}
    return Correction.model_validate(given.model_dump(include={"range", "missing"}) | kept)
