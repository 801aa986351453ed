"""The keys that a job for the table's network takes where it sets none."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Job
from fedstride.table.network import STORED, stored_schema
from fedstride.table.options import Options, has_name


def network_defaults(job: Job, options: Options, folder: Path) -> dict[str, Any]:
    if options.columns is not None:
        for key in options.model_fields_set & {"use", "leave_out", "keep", "corrections"}:
            raise FedstrideError(
                f"The job's options.{key} does nothing beside options.columns, which lists every "
                "column in full. Remove one of them."
            )
    # Larger batches did worse on skewed sites, whose gradients Adam then scales too unequally.
    defaults: dict[str, Any] = {"local": {"steps": 20, "batch_size": 64, "lr": 0.005}}
    if options.test_share and not job.privacy.is_differential:
        defaults["stop"] = {"publish": "best"}
    if job.weights and options.columns is None:
        defaults["options"] = _stored_options(folder / Path(job.weights).expanduser(), options)
    elif job.rounds and not options.label:
        raise FedstrideError(
            "The job's options.label is required: the column to predict. To describe the sites' "
            "tables and train nothing, set rounds = 0."
        )
    return defaults


def _stored_options(path: Path, options: Options) -> dict[str, Any]:
    if not path.is_file():
        raise FedstrideError(f"The weights file {path} does not exist.")
    try:
        schema = stored_schema(load_file(path))
    except SafetensorError:
        schema = None
    if not schema:
        raise FedstrideError(f"{path} is not a network that fedstride.table:Table has trained.")
    if options.label and not has_name([options.label], schema.label):
        raise FedstrideError(f"{path} predicts {schema.label!r}, and not {options.label!r}.")
    stored = schema.model_dump(mode="json", include=STORED, exclude_defaults=True)
    if options.label:  # in the job's spelling
        stored["columns"][options.label] = stored["columns"].pop(schema.label)
    return stored
