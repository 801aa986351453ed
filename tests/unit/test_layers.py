"""Imports point one way: proto, common, then the coordinator and the worker, then the rest."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "proto": {"proto"},
    "common": {"proto", "common"},
    "coordinator": {"proto", "common", "coordinator"},
    "worker": {"proto", "common", "worker"},
}
PACKAGES = {path.stem for path in (ROOT / "fedstride").iterdir()}
TORCH = ("torch", "safetensors.torch", "fedstride.common.training")


def named_modules(path):
    """Those that it imports anywhere, and those of ours that its strings name."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import(names=names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                assert not level, f"{path} has a relative import"
                yield from (f"{module}.{each.name}" for each in names)
            case ast.Constant(value=str(text)):
                if (found := re.fullmatch(r"(fedstride\.(\w+)[\w.]*)(:\w*)?", text)) and (
                    found[2] in PACKAGES
                ):
                    yield found[1]


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_names_only_those_below_it(layer):
    used = {
        (str(path.relative_to(ROOT)), name.split(".")[1])
        for path in (ROOT / layer).rglob("*.py")
        for name in named_modules(path)
        if name.startswith("fedstride.")
    }
    assert used
    assert [pair for pair in used if pair[1] not in MAY_IMPORT[layer]] == []


def test_torch_has_one_place_in_common_and_one_in_the_coordinator():
    users = {
        str(path.relative_to(ROOT))
        for layer in ("common", "coordinator")
        for path in (ROOT / layer).rglob("*.py")
        if path.parent != ROOT / "common" / "training"
        and any(name.startswith(TORCH) for name in named_modules(path))
    }
    # The first names it only for the hooks that run on a worker.
    assert users == {"common/algorithm.py", "coordinator/run/task_host.py"}
