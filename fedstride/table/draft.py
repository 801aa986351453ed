"""`fedstride init --from`: a job for a table, for its author to review."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from fedstride.common import limits
from fedstride.common.job.wire import to_table
from fedstride.common.logs import listing, plain
from fedstride.table.column_types import LeftOut, describe_feature, describe_label
from fedstride.table.examples import MIN_ROWS, positions
from fedstride.table.reading.cells import Cells, TableError
from fedstride.table.reading.rows import read_rows
from fedstride.table.reading.spelling import name_key, tidy
from fedstride.table.schema import Column, Schema

_LARGE = 2000  # rows, from which a site has more to learn in a round
_TEMPLATE = """\
# Review this job before you share it. Its ranges and categories come from a sample, and each rests
# on at least {min_rows} of its rows. Add what other sites have, and delete the columns that should
# not be learnt from. fedstride's docs/guides/tables.md explains every key.
task = "fedstride.table:Table"
rounds = 20

[workers]
count = 1  # the number of sites
# data = ["a.csv", "b.csv"]  # their files, to try the job on one host

[local]
steps = {steps}
batch_size = {batch_size}
lr = 0.003

[options]
{options}

[options.columns]
{columns}
"""


@dataclass(frozen=True)
class Draft:
    schema: Schema
    left_out: dict[str, str]
    """Column to reason."""
    rare_classes: list[str]
    """For the author's screen, and not for the job."""
    size: int

    def summary(self) -> list[str]:
        schema = self.schema
        classes = len(schema.target.names)
        aim = f"one of {classes} classes" if classes else "a number"
        rare = (
            f"These classes are too rare in the sample to be named: {listing(self.rare_classes)}. "
            "Add to the job those that it should learn."
        )
        return [
            f"Predicts {schema.label}, {aim}, from {listing(list(schema.features))}.",
            *(f"{name} is left out: {why}." for name, why in self.left_out.items()),
            *([rare] if self.rare_classes else []),
        ]

    def to_toml(self) -> str:
        chosen = self.schema.model_dump(exclude={"columns"}, exclude_unset=True)
        options = [f"{key} = {_toml(value)}" for key, value in chosen.items()]
        columns = [
            f"{_key(name)} = {_toml(column.model_dump(exclude_defaults=True))}"
            for name, column in self.schema.columns.items()
        ]
        columns += [f"# {plain(name)} is left out: {why}" for name, why in self.left_out.items()]
        steps, batch_size = (20, 64) if self.size < _LARGE else (50, 256)
        return _TEMPLATE.format(
            min_rows=MIN_ROWS,
            options="\n".join(options),
            columns="\n".join(columns),
            steps=steps,
            batch_size=batch_size,
        )


def draft_job(
    sample: Path, label: str, kind: str | None, header: Sequence[str], keep: Sequence[str]
) -> Draft:
    rows = read_rows(sample, list(header) or [label], *filter(None, [header]))
    source, label = rows.sheet.source, rows.column(label).name
    kept = {rows.column(name).name for name in keep}
    if len(rows) < 2 * MIN_ROWS:
        raise TableError(
            f"{source} has {len(rows)} rows. A job must say nothing about any one row, so it "
            f"takes a sample of at least {2 * MIN_ROWS}."
        )
    try:
        columns = {label: describe_label(rows, label, kind)}
    except LeftOut as reason:
        raise TableError(f"{source}: column {label!r} cannot be the label: {reason}.") from None
    left_out = {}
    for name in sorted(set(rows.names) - {label, ""}, key=name_key):
        try:
            columns[name] = describe_feature(rows, name, keep=name in kept)
        except LeftOut as reason:
            left_out[name] = str(reason)
    if len(columns) == 1:
        reasons = "".join(f" {name!r} is left out: {why}." for name, why in left_out.items())
        raise TableError(f"{source} has no column to learn from.{reasons}")
    options: dict[str, object] = {"label": label, "test_share": 0.2}
    options |= {"header": list(header)} if header else {}
    rare = _rare_classes(rows.column(label), columns[label])
    options |= {"skip_rare_labels": True} if rare else {}
    draft = Draft(Schema.model_validate(options | {"columns": columns}), left_out, rare, len(rows))
    sent = draft.schema.model_dump(mode="json", exclude_defaults=True)
    if to_table(sent).ByteSize() > limits.OPTIONS_BYTES:
        raise TableError(
            f"{source} has too many columns and categories for a job, whose options hold "
            f"{limits.OPTIONS_BYTES >> 10} KiB. Delete some columns from the sample."
        )
    return draft


def _rare_classes(cells: Cells, label: Column) -> list[str]:
    if not label.categories:
        return []
    return sorted(
        {tidy(cells.distinct[at]) for at in positions(cells, label)[1].nonzero()[0].tolist()}
    )


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: object) -> str:
    match value:
        case dict():
            return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
        case list():
            return f"[{', '.join(map(_toml, value))}]"
        case float() if value.is_integer() and abs(value) < 1e15:
            return str(int(value))
        case date():
            return f'"{value}"'
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
