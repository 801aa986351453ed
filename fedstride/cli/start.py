"""Commands that take no code: demo, init and predict."""

import json
import shlex
from importlib import resources
from pathlib import Path

import click

from fedstride.cli import options
from fedstride.common.errors import FedstrideError, requiring_extra
from fedstride.common.logs import plain


@click.command()
@options.option(
    "--state",
    type=options.PATH,
    metavar="DIR",
    help="Where the two runs go.  [default: a new folder under ./runs]",
)
@options.settings
@options.device
def demo(state: Path | None, settings: tuple[str, ...], device: str) -> None:
    """Train on bundled digits, stride beside FedAvg."""
    from fedstride.launch.demo import compare

    compare(state, settings, device)


@click.command()
@click.argument("folder", metavar="DIR", type=options.PATH)
@options.option(
    "--from",
    "sample",
    type=options.FILE,
    metavar="FILE",
    help="List the table's columns in the job, from this CSV, Parquet or xlsx sample.",
)
@options.option(
    "--label", metavar="COLUMN", help="Write a job for tables that predicts this column."
)
@options.option("--id", "person", metavar="COLUMN", help="The column that tells people apart.")
@options.option(
    "--kind",
    type=click.Choice(["classification", "regression"], case_sensitive=False),
    help="[default: by the label's values]",
)
@options.option("--header", metavar="A,B,...", help="The columns' names, if the table has none.")
@options.option(
    "--keep",
    metavar="COLUMN",
    multiple=True,
    help="Keep a column that looks like an identifier. Repeatable.",
)
def init(
    folder: Path,
    sample: Path | None,
    label: str | None,
    person: str | None,
    kind: str | None,
    header: str | None,
    keep: tuple[str, ...],
) -> None:
    """Write a working task and job to edit, or a job for a table."""
    names = [name.strip() for name in header.split(",")] if header else []
    if sample and label:
        with requiring_extra("table"):
            from fedstride.table.draft import draft_job

            draft = draft_job(sample, label, kind, names, keep, person)
        _write(folder, {"job.toml": draft.to_toml().encode()})
        click.echo("\n".join(map(plain, draft.summary())))
        click.echo(f"Wrote {folder / 'job.toml'}. Review it, then try it on the sample:\n")
        # The job is shared, so the sample's path stays out of it.
        data = json.dumps([str(sample.resolve())], ensure_ascii=False)
        _suggest_run(folder, "--set", f"workers.data={data}")
    elif label:
        from fedstride.table.job_text import job_without_sample

        text = job_without_sample(label, kind, names, list(keep), person)
        _write(folder, {"job.toml": text.encode()})
        click.echo(f"Wrote {folder / 'job.toml'}. Try it on your own files:\n")
        data = 'workers.data=["a.csv", "b.csv"]'
        _suggest_run(folder, "--set", "workers.count=2", "--set", data)
    elif sample or person or kind or header or keep:
        raise click.UsageError("A job for a table takes --label COLUMN.")
    else:
        template = resources.files("fedstride.template")
        _write(folder, {name: (template / name).read_bytes() for name in ("task.py", "job.toml")})
        click.echo(f"Wrote {folder / 'task.py'} and {folder / 'job.toml'}. Try them:\n")
        _suggest_run(folder)


def _write(folder: Path, contents: dict[str, bytes]) -> None:
    for name in contents:
        if (folder / name).exists():
            raise FedstrideError(f"{folder / name} already exists. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)


def _suggest_run(folder: Path, *more: str) -> None:
    command = ["fedstride", "run", str(folder / "job.toml"), "--state", str(folder / "state")]
    click.echo(f"    {shlex.join([*command, *more])}")


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("table", metavar="FILE", type=options.FILE)
@options.option(
    "--out",
    type=options.FILE,
    metavar="FILE",
    help="Where to write: .csv, .xlsx or .parquet.  [default: CSV on standard output]",
)
def predict(model: Path, table: Path, out: Path | None) -> None:
    """Add a table model's predictions to the rows of FILE.

    MODEL is a finished run's state folder, or its model.safetensors.
    """
    if out and out.exists() and (out.samefile(table) or out.samefile(model)):
        raise FedstrideError(f"--out would overwrite {out}, which is read. Name another file.")
    with requiring_extra("table"):
        from fedstride.table.predict import predict, write

        write(*predict(model, table), out)


COMMANDS = [demo, init, predict]
