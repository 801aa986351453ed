"""The built-in task for tables."""

import importlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedstride.common.analysis.columns import Keys
from fedstride.common.analysis.description import Description
from fedstride.common.analysis.questions import Asking, Fit, Question, Sums
from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.common.job.schema import Job
from fedstride.common.site import Site
from fedstride.common.tensors.dtypes import Array
from fedstride.common.training.built_in import BuiltInTask
from fedstride.table import additive, agreement, described
from fedstride.table.job_defaults import network_defaults
from fedstride.table.network import Network as Network
from fedstride.table.network import label_scale as label_scale
from fedstride.table.network import mean_loss
from fedstride.table.network import stored_schema as stored_schema
from fedstride.table.options import column_key, read_options
from fedstride.table.schema import MOST_TEST_ROWS as MOST_TEST_ROWS
from fedstride.table.schema import Schema, read_schema

if TYPE_CHECKING:
    from fedstride.table.site_table import SiteTable


class Table(BuiltInTask):
    """Its options are those of `Options`. The coordinator needs none of the table libraries."""

    def __new__(cls, **options: Any) -> Self:
        if cls is Table and read_options(options).model != "network":
            exact = importlib.import_module("fedstride.table.exact.task")
            return cast(Self, object.__new__(exact.ExactTable))
        return object.__new__(cls)

    def __init__(self, **options: Any) -> None:
        self.options = read_options(options)
        self.label, self.keys = self.options.label, Keys(column_key, self.options.category_key)
        self._seeds: dict[Site, int] = {}
        self._gradients: tuple[Site, additive.SiteGradients] | None = None
        self._table: tuple[Site, SiteTable] | None = None
        self._latest: tuple[Site, TensorDataset, TensorDataset] | None = None

    def needs_description(self) -> bool:
        return self.options.columns is None

    def job_defaults(self, job: Job, folder: Path) -> dict[str, Any]:
        return network_defaults(job, self.options, folder)

    def default_scores(self) -> list[str]:
        if not self.options.test_share:
            return []
        return ["auroc"] if self.schema.target.categories else ["r2"]

    def describe(self, site: Site) -> Mapping[str, Any]:
        self._seeds[site], table = torch.initial_seed(), self.site_table(site)
        return table.columns | dict.fromkeys(table.left_out)

    def fit(self, description: Description) -> Asking[Fit | None]:
        yield from agreement.check_agreement(description, self.options)
        if self.options.model != "network":
            return None
        weights = yield from additive.fit_additive(self.schema)
        return Fit({"start": weights}, {}, "")

    def answer(self, site: Site, question: Question, floor: int) -> Sums:
        """A subclass that asks further questions passes these on."""
        if question.kind == additive.GRADIENT:
            if not self._gradients or self._gradients[0] != site:
                schema = read_schema(question.given["schema"])
                train = self._split(site, schema)[0]
                self._gradients = site, additive.SiteGradients(schema, train)
            return self._gradients[1].at(question.given["weights"])
        if question.kind not in (agreement.FAULTS, agreement.SIDES):
            return super().answer(site, question, floor)
        from fedstride.table.comparison import compare

        return compare(self.site_table(site), question, floor)

    def persons(self, site: Site) -> Array | None:
        return self.site_table(site).persons

    def site_table(self, site: Site) -> SiteTable:
        """The site's file as typed columns. It is read once."""
        if not self._table or self._table[0] != site:
            with requiring_extra("table"):
                from fedstride.table.site_table import SiteTable

                self._table = site, SiteTable(_file(site), self.options)
        return self._table[1]

    def site_column(self, site: Site, name: str, statistics: Mapping[str, Any]) -> Array:
        """A described column's entry for each of the site's rows, given its pooled statistics.

        Numbers are float64 with NaN, and dates datetime64[s] with NaT. Categories are str with
        None, spelt as in the statistics where those list them.
        """
        return self.site_table(site).as_described(name, statistics)

    def described_name(self, name: str) -> str:
        """The description's spelling of a column that the job names, such as the label."""
        return described.find(self.description, name)

    def predictors(self) -> list[str]:
        """The described columns to learn from, in order of name."""
        return described.predictors(self.description, self.options)

    @cached_property
    def schema(self) -> Schema:
        """The job's own columns, or else those of the description."""
        return described.schema_of(self.description, self.options)

    def model(self) -> nn.Module:
        network = Network(self.schema)
        if start := self.fitted.get("start"):
            network.start_from(start, self.description[self.schema.label]["count"])
        return network

    def train_data(self, site: Site) -> TensorDataset:
        return self._split(site, self.schema)[0]

    def test_data(self, site: Site) -> TensorDataset | None:
        return self._split(site, self.schema)[1] if self.schema.test_share else None

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The prior weighs as one over the federation's rows, so no table needs its own tuning."""
        inputs, labels, row_share = batch
        loss = mean_loss(self.schema, model(inputs), labels)
        noise = 1.0 if self.schema.target.categories else 2 * loss.detach()  # the error's variance
        penalty: Tensor = self.schema.penalty * row_share[0] * noise * cast(Network, model).prior()
        return loss + (penalty - penalty.detach())  # it steers, but stays out of the reported loss

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor | float]:
        inputs, labels = batch
        outputs = model(inputs)
        loss = mean_loss(self.schema, outputs, labels)
        if self.schema.target.categories:
            return {
                "loss": loss,
                "accuracy": int((outputs.argmax(1) == labels).sum()) / len(labels),
            }
        errors, unit = outputs[:, 0] - labels, label_scale(self.schema)[1]
        mae, mse = float(errors.abs().mean()) * unit, float(errors.square().mean()) * unit**2
        return {"loss": loss, "mae": mae, "mse": mse}

    def outputs(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Logits, or else predictions in the label's own units."""
        outputs, labels = model(batch[0]), batch[1]
        if self.schema.target.categories:
            return outputs, labels
        middle, unit = label_scale(self.schema)
        return outputs[:, 0].double() * unit + middle, labels.double() * unit + middle

    def _split(self, site: Site, schema: Schema) -> tuple[TensorDataset, TensorDataset]:
        if not self._latest or self._latest[0] != site:
            with requiring_extra("table"):
                from fedstride.table.examples import read_listed
                from fedstride.table.splitting import split

                is_read = self._table and self._table[0] == site
                rows = self.site_table(site).rows if is_read else read_listed(_file(site), schema)
            # The data's seed comes from the job's and the site, so every stage holds out the same
            # rows, also after a restart.
            seed = self._seeds.get(site, torch.initial_seed())
            self._latest = site, *split(rows, schema, self.options.id, site.count, seed)
        return self._latest[1:]


def _file(site: Site) -> Path:
    if site.data is None:
        raise FedstrideError(
            "The table task needs this site's file. Give the worker --data FILE, or list "
            "workers.data in the job."
        )
    return site.data
