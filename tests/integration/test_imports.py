"""What fresh coordinator and worker processes have imported by the end of their work."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fedstride
from fedstride.common.job.schema import BUILT_IN
from tests.support.processes import wait_for
from tests.support.scripts import Point, climber, site, start, weights_job

PROGRAM = """
import sys
from fedstride.cli import main
try:
    main()
finally:
    print(*sys.modules)
"""
DP = {"per_site.epsilon": 1000, "per_site.clip": 1}


@contextmanager
def fresh(fed, *arguments):
    """Yields a set, which holds the command's modules once it has ended."""
    modules, command = set(), [sys.executable, "-c", PROGRAM, *map(str, arguments)]
    with subprocess.Popen(command, cwd=fed.folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield modules
            modules.update(process.communicate(timeout=90)[0].split())
        finally:
            process.kill()
    assert process.returncode == 0


def coordinator(fed):
    return fresh(fed, "coordinator", "job.toml", "--state", fed.state, "--listen", fed.advertised)


def narrow_point():
    model = Point(1.0).bfloat16()
    model.register_buffer("scale", torch.ones(2).to(torch.float8_e4m3fn))
    model.register_buffer("level", torch.ones(2).half())
    return model


def script():
    model, optimizer, step = climber(narrow_point())
    for _ in fedstride.join(model, optimizer, examples=1, steps=1):
        step()


@pytest.mark.parametrize(
    "sections",
    [
        *({"algorithm": {"name": name}} for name in BUILT_IN),
        {"transport": {"compression": "int8"}, "algorithm": {"aggregate": "median"}},
        {"privacy": {"secure_aggregation": True, **DP}},
    ],
    ids=[*BUILT_IN, "compression", "masks and noise"],
)
def test_a_job_that_names_weights_needs_neither_torch_nor_the_worker(fed, sections):
    count = 2 if "privacy" in sections else 1
    weights_job(fed, narrow_point(), 2, count, **sections)
    sites = [name for index in range(count) if site(fed, name := f"site-{index}")]
    with coordinator(fed) as modules:
        wait_for((fed.state / "status.json").exists)
        for process in [start(fed, name, script) for name in sites]:
            process.succeeds()
    assert "fedstride.coordinator.run.executor" in modules
    assert not {"torch", "fedstride.worker"} & modules
    assert fed.model()["w"].item() > 1


def test_the_two_sides_of_a_task_never_import_each_other_nor_the_coordinator_torch(fed):
    fed.job("SavedBowl", 2, 1, algorithm={"name": "stride-plus"})
    own = site(fed)
    options = ["--task", fed.task, "--state", own["state"], "--invite", own["invite"]]
    with coordinator(fed) as served, fresh(fed, "worker", *options) as worked:
        pass
    sides = {"fedstride.coordinator", "fedstride.worker"}
    assert (served & sides, worked & sides) == ({"fedstride.coordinator"}, {"fedstride.worker"})
    assert "torch" not in served  # other processes build the initial weights, and save
    assert (fed.state / "saved/w.txt").read_text() == str(fed.model()["w"].tolist())
    assert "ml_dtypes" not in served | worked  # it is slow to import, and float32 needs none

    for command in (["export", "1", "--out", "first.safetensors"], ["rollback", "1"]):
        with fresh(fed, *command, "--state", fed.state) as modules:
            pass
        assert "fedstride.coordinator.run.store" in modules
        assert "torch" not in modules


def test_only_our_own_commands_silence_grpc():
    program = (
        "import os, sys, fedstride, fedstride.worker.rpc.link; from fedstride.cli import main\n"
        "print(os.getenv('GRPC_VERBOSITY'))\n"
        "try: main(['--version'])\n"
        "finally: print(os.getenv('GRPC_VERBOSITY'))"
    )
    environment = {key: value for key, value in os.environ.items() if key != "GRPC_VERBOSITY"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert (output.split()[0], output.split()[-1]) == ("None", "NONE")


def test_every_benchmark_imports():
    """No other test runs them. Their `programs` need the peers' own environments."""
    root = Path(__file__).parents[2]
    files = [*root.glob("benchmarks/*.py"), *root.glob("benchmarks/convergence/[!_]*.py")]
    names = [".".join(file.relative_to(root).with_suffix("").parts) for file in files]
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=root, check=True)
