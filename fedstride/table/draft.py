"""`fedstride init --from`: a job for a table, for its author to review."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedstride.common import limits
from fedstride.common.job.wire import to_table
from fedstride.common.logs import listing, plain
from fedstride.table.column_types import LeftOut, describe_feature, describe_label
from fedstride.table.examples import MIN_ROWS, positions
from fedstride.table.identifiers import find_identifiers, person_numbers
from fedstride.table.job_text import job_text, toml_key, toml_value
from fedstride.table.reading.cells import Cells, TableError
from fedstride.table.reading.rows import read_rows
from fedstride.table.reading.spelling import name_key, tidy
from fedstride.table.schema import Column, Schema

_REVIEW = f"""\
# Review this job before you share it. Its ranges and categories come from a sample, and each rests
# on at least {MIN_ROWS} of its rows. Add what other sites have, and delete the columns that should
# not be learnt from. fedstride's docs/guides/tables.md explains every key.
"""
_JOB_ADVICE = re.compile(r"(?<=\.) [A-Z][^.]*\b(the job|a range)\b[^.]*\.")


@dataclass(frozen=True)
class Draft:
    schema: Schema
    person: str | None
    """The id column."""
    left_out: dict[str, str]
    """Column to reason."""
    faults: dict[str, str]
    """Column to error. These and the rare classes quote cells, so they stay out of the job."""
    rare_classes: list[str]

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
            *self.faults.values(),
            *([rare] if self.rare_classes else []),
        ]

    def to_toml(self) -> str:
        chosen = self.schema.model_dump(exclude={"columns"}, exclude_unset=True)
        chosen |= {"id": self.person} if self.person else {}
        columns = [
            f"{toml_key(name)} = {toml_value(column.model_dump(exclude_defaults=True))}"
            for name, column in self.schema.columns.items()
        ]
        columns += [f"# {plain(name)} is left out: {why}" for name, why in self.left_out.items()]
        return _REVIEW + job_text(chosen) + "\n[options.columns]\n" + "\n".join(columns) + "\n"


def draft_job(
    sample: Path,
    label: str,
    kind: str | None,
    header: Sequence[str],
    keep: Sequence[str],
    person: str | None,
) -> Draft:
    rows = read_rows(sample, list(header) or [label], *filter(None, [header]))
    source, label = rows.sheet.source, rows.column(label).name
    person = person and rows.column(person).name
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
    except TableError as error:
        raise TableError(_without_job(str(error))) from None
    names = sorted(set(rows.names) - {label, person, ""}, key=lambda name: (name_key(name), name))
    persons = person_numbers(rows.column(person)) if person else None
    left_out = find_identifiers(rows, [name for name in names if name not in kept], persons)
    faults = {}
    for name in (name for name in names if name not in left_out):
        try:
            columns[name] = describe_feature(rows, name, persons)
        except LeftOut as reason:
            left_out[name] = str(reason)
        except TableError as error:
            left_out[name], faults[name] = "it could not be read", _without_job(str(error))
    left_out = {name: left_out[name] for name in names if name in left_out}
    if len(columns) == 1:
        reasons = "".join(
            f" {x!r} is left out: {faults.get(x, why)}." for x, why in left_out.items()
        )
        raise TableError(f"{source} has no column to learn from.{reasons}")
    options: dict[str, object] = {"label": label, "test_share": 0.2}
    options |= {"header": list(header)} if header else {}
    rare = _rare_classes(rows.column(label), columns[label])
    options |= {"skip_rare_labels": True} if rare else {}
    schema = Schema.model_validate(options | {"columns": columns})
    draft = Draft(schema, person, left_out, faults, rare)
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


def _without_job(message: str) -> str:
    """A reading error without its advice to edit the job, which has not been written."""
    return _JOB_ADVICE.sub("", message)
