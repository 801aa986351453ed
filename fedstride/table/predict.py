"""`fedstride predict`: a trained model applied to a new file."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load

from fedstride.common.errors import FedstrideError
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.status import stale_model
from fedstride.table.examples import encode
from fedstride.table.model import Network, label_scale, stamped_schema
from fedstride.table.reading.rows import Rows, read_rows
from fedstride.table.schema import Schema

_BATCH = 4096
_DIGITS = 6  # float32 holds no more


def predict(model: Path, path: Path) -> tuple[Rows, pd.DataFrame]:
    """The file's rows, and the new columns for those that hold data, by row number."""
    schema, network = _load(model)
    headers = []
    if schema.header:  # a new file may well lack the label
        headers = [schema.header, [name for name in schema.header if name != schema.label]]
    rows = read_rows(path, list(schema.features), *headers)
    inputs = torch.from_numpy(encode(rows, schema))
    with torch.inference_mode():
        outputs = torch.cat([network(batch) for batch in inputs.split(_BATCH)]).double()
    columns: dict[str, Any] = {}
    if classes := schema.target.names:
        names = pd.Series(classes if len(set(map(type, classes))) == 1 else map(str, classes))
        columns[f"predicted_{schema.label}"] = names.array[outputs.argmax(1).numpy()]
        for name, share in zip(classes, outputs.softmax(1).T, strict=True):
            columns[f"probability_{name}"] = share.numpy().round(4)
    else:
        middle, unit = label_scale(schema)
        digits = _DIGITS - 1 - int(f"{unit:e}".partition("e")[2])
        columns[f"predicted_{schema.label}"] = (middle + unit * outputs[:, 0]).numpy().round(digits)
    return rows, pd.DataFrame(columns, index=rows.data.index)


def _load(path: Path) -> tuple[Schema, Network]:
    if path.is_dir():
        if not (path / "model.safetensors").exists():
            raise FedstrideError(
                f"{path} holds no model.safetensors. Finish the run, or use `fedstride export`."
            )
        if stale := stale_model(CoordinatorFolder(path)):
            raise FedstrideError(f"{stale} Or name that file itself.")
        path /= "model.safetensors"
    try:
        tensors = load(path.read_bytes())
    except SafetensorError:
        raise FedstrideError(
            f"{path} is not a model. Name a run's state folder, or its model.safetensors."
        ) from None
    if not (schema := stamped_schema(tensors)):
        raise FedstrideError(f"{path} was not trained by the task fedstride.table:Table.")
    network = Network(schema)
    network.load_state_dict(tensors)
    return schema, network.eval()
