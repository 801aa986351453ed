"""The table task for a job whose `options.model` is a regression."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedstride.common.analysis.description import Description
from fedstride.common.analysis.questions import Asking, Fit, Question, Sums
from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Job
from fedstride.common.site import Site
from fedstride.common.tensors.dtypes import Array
from fedstride.table.exact import fitting
from fedstride.table.exact.answers import SiteCases
from fedstride.table.exact.design import Design, Variable
from fedstride.table.exact.model import Regression, RegressionModule
from fedstride.table.task import MOST_TEST_ROWS, Table

_TRAINING = "local", "algorithm", "transport", "stop"


class ExactTable(Table):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._share = self.options.test_share if "test_share" in options else 0
        self._is_scored = bool(self._share) and self.options.model != "cox"
        self._most_rounds = 0
        self._seeds: dict[Site, int] = {}
        self._cases: tuple[Site, SiteCases] | None = None

    def needs_description(self) -> bool:
        return True

    def job_defaults(self, job: Job, folder: Path) -> dict[str, Any]:
        model = f'options.model = "{self.options.model}"'
        if job.privacy.is_differential:
            raise FedstrideError(f"Differential privacy does not cover the sums of {model}.")
        if not self.label:
            raise FedstrideError("The job's options.label is required: the column to predict.")
        if job.scores and not self._is_scored:
            raise FedstrideError(
                f"With {model}, scores does nothing. It scores the rows that options.test_share "
                "holds out, and a Cox model has its C-index instead."
            )
        for key in self._idle_keys(job):
            raise FedstrideError(f"{key} does nothing with {model}; remove it.")
        self._most_rounds = job.rounds
        return {}

    def default_scores(self) -> list[str]:
        return ["auroc" if self.options.model == "logistic" else "r2"] * self._is_scored

    def describe(self, site: Site) -> Mapping[str, Any]:
        self._seeds[site] = torch.initial_seed()
        return super().describe(site)

    def fit(self, description: Description) -> Asking[Fit | None]:
        yield from super().fit(description)
        return (yield from fitting.fit(description, self.options, self._most_rounds))

    def answer(self, site: Site, question: Question, floor: int) -> Sums:
        if "design" not in question.given:
            return super().answer(site, question, floor)
        design = Design.model_validate(question.given["design"])
        return self._site_cases(site, design).answer(question, floor)

    def model(self) -> nn.Module:
        return RegressionModule(self._regression)

    def train_data(self, site: Site) -> TensorDataset:
        return TensorDataset(torch.empty(0))

    def test_data(self, site: Site) -> TensorDataset | None:
        if not self._is_scored:
            return None
        self._seeds[site], design = torch.initial_seed(), self._regression.design
        cases = self._site_cases(site, design).held_out
        labels = (cases.labels - design.label.centre) / design.label.scale
        parts = design.matrix(cases.values), labels
        return TensorDataset(*(torch.from_numpy(each).float() for each in parts))

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor | float]:
        outputs, labels = self.outputs(model, batch)
        if self.options.model == "logistic":
            return {"loss": nn.functional.cross_entropy(outputs, labels)}
        return {"loss": (outputs - labels).square().mean()}

    def outputs(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        eta, labels, label = model(batch[0]), batch[1], self._regression.design.label
        if self.options.model == "logistic":
            return torch.stack([torch.zeros_like(eta), eta], 1), labels.long()
        means = eta.exp() if self.options.model == "poisson" else eta
        means, labels = (x.cpu().double() * label.scale + label.centre for x in (means, labels))
        return means, labels

    @cached_property
    def _regression(self) -> Regression:
        if not self.fitted:
            raise FedstrideError("This run began with another model. Use another --state folder.")
        return Regression.of(self.fitted, self.options)

    def _idle_keys(self, job: Job) -> Iterator[str]:
        given = job.model_dump(exclude_defaults=True)
        tables = {name: list(given.get(name, ())) for name in _TRAINING}
        for name, keys in (
            ("workers", ("per_round", "quorum")),
            ("privacy", ("range",)),
            ("options", ("hidden", "penalty", "skip_rare_labels")),
        ):
            tables[name] = [key for key in keys if key in given.get(name, ())]
        columns = self.options.columns or {}
        tables["options.columns"] = [f"{x}.scale" for x in columns if columns[x].scale == "log"]
        yield from ["weights"] * bool(job.weights)
        yield from (f"{name}.{key}" for name, keys in tables.items() for key in keys)

    def _site_cases(self, site: Site, design: Design) -> SiteCases:
        def column(variable: Variable) -> Array:
            return self.site_column(site, variable.name, {"kind": variable.kind})

        if not (self._cases and self._cases[0] == site and self._cases[1].design == design):
            self._cases, table = None, self.site_table(site)
            persons = np.arange(len(table.rows)) if table.persons is None else table.persons
            # The data's seed comes from the job's and the site, so scoring holds out the same.
            places = np.random.default_rng(self._seeds[site]).permutation(persons.max() + 1)
            share = min(self._share, MOST_TEST_ROWS / len(persons))
            is_held_out = places[persons] < round(share * len(places))
            key = self.options.category_key
            self._cases = site, SiteCases(design, column, key, persons, is_held_out)
        return self._cases[1]
