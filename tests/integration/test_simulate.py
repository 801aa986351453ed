"""`simulate` against `run`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import key_to_pem, new_key
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.invitations import invite
from fedstride.simulator import site_runner
from fedstride.simulator.ray_files import stage
from tests.support import points
from tests.support.faults import die, override
from tests.support.federation import TASKS, Federation

SAMPLED = {"workers": {"per_round": 3}}
COMPRESSED = {"transport": {"compression": "int4"}, "options": {"ballast": 2000}}


def without_times(fed):
    sites = [json.loads(line) for line in (fed.state / "sites.jsonl").read_text().splitlines()]
    for site in (site for line in sites for site in line["sites"].values()):
        site.pop("seconds", None)
    return fed.digest(), [line | {"seconds": 0} for line in fed.lines()], sites


@pytest.mark.parametrize(
    ("task", "sections"),
    [
        ("Net", SAMPLED),
        ("Net", SAMPLED | COMPRESSED | {"algorithm": {"name": "stride-plus"}}),
        ("Net", {"privacy": {"secure_aggregation": True}, "options": {"sizes": [9, 0, 5, 30, 2]}}),
        ("Loaded", {"algorithm": {"aggregate": "median"}}),
        ("Spoiled", {"options": {"how": "nan"}, "workers": {"per_round": 3, "quorum": 3}}),
        ("Spoiled", {"options": {"how": "shape"}, "workers": {"quorum": 2}}),
    ],
)
def test_it_gives_the_bytes_and_the_lines_of_run(fed, tmp_path, task, sections):
    with Federation(tmp_path / "real") as real:
        status = real.job(task, 4, 5, **sections).run().wait()
    processes = 1 if task == "Spoiled" else 2  # it counts its rounds, in one process's memory
    assert fed.job(task, 4, 5, **sections).simulate(f"--processes={processes}").wait() == status
    assert without_times(fed) == without_times(real)
    assert fed.status().state == real.status().state == ("failed" if status else "done")


def test_it_resumes_after_kills_and_with_few_sites_in_memory(fed, tmp_path):
    with Federation(tmp_path / "calm") as calm:
        calm.job("Net", 6, 5, **SAMPLED, **COMPRESSED).simulate("--processes=1").succeeds()
    fed.job("Net", 6, 5, **SAMPLED, **COMPRESSED)
    for fault in (
        die(points.after_first_site, 2),
        die(points.before_commit, 4),
        die(points.after_commit, 5),
    ):
        assert fed.simulate("--processes=1", setup=fault).wait() == -signal.SIGKILL
    killed = fed.simulate("--processes=2", setup=die(points.after_first_site, 6))
    killed.fails("was killed", "same command")
    fed.simulate(setup=override(site_runner, "SITES_IN_MEMORY", 2)).succeeds()
    assert without_times(fed) == without_times(calm)


def test_ten_thousand_sites_share_their_anchors(fed):
    options = {"targets": list(range(10_000))}
    fed.job("Line", 8, 10_000, options=options, workers={"per_round": 50})
    fed.simulate("--processes=1").succeeds()  # a pipe would double the time of 10,000 probes
    assert len({name for line in fed.lines() for name in line["workers"]}) > 380
    # Nine globals, five averages, the lead, the moves, the empty frozen tensors, and the task.
    assert len(list((fed.state / "checkpoints").iterdir())) == 9 + 5 + 4


def test_a_failing_task_ends_it_with_the_traceback(fed):
    simulation = fed.job("Broken", 2, 3).simulate("--processes=2")
    simulation.fails("patient-4711.png", "The task raised", traceback=True)
    fed.until(lambda: not simulation.group())
    assert fed.status().state == "failed"


def test_a_state_folder_is_for_real_workers_or_for_simulated_ones(fed, tmp_path):
    fed.job("Line", 1, 2).simulate().succeeds()
    fed.run().fails("holds a simulation")
    with Federation(tmp_path / "real") as real:
        real.job("Line", 1, 2).run().succeeds()
        real.simulate().fails("holds a run with real workers")


def test_a_cluster_is_sent_no_secret_under_any_name(tmp_path):
    job, target, key = tmp_path / "job", tmp_path / "target", new_key()
    line = invite(CoordinatorFolder(job / "runs/[old]"), "a", Address.parse("127.0.0.1:1"), 1)
    contents = {
        "task.py": b"",
        "runs/rows.csv": b"0,1",
        "notes.md": b"An invitation starts with fedstride1-, and holds a PRIVATE KEY.",
        ".gitignore": b"*.csv",
        "runs/mail.txt": f"Hello,\n{line[:6]}\n{line[6:]}".encode("utf-16"),
        "runs/a": line.encode(),
        "b.json": json.dumps(key_to_pem(key)).encode(),
        "c.bin": key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()),
    }
    for name, content in contents.items():
        (job / name).write_bytes(content)
    (job / "link").symlink_to(job / "runs/[old]/authority.json")
    (job / "runs/loop").symlink_to(job)
    target.mkdir()
    stage(job, target, job / "state")
    sent = {str(path.relative_to(target)) for path in target.rglob("*")}
    assert sent == {"task.py", "notes.md", "runs", "runs/rows.csv"}


ON_TWO_NODES = """
ip link set lo up
{python} -c '
import subprocess, sys, ray.cluster_utils
cluster = ray.cluster_utils.Cluster()
for cpus in (1, 1):
    cluster.add_node(num_cpus=cpus, include_dashboard=False, object_store_memory=80 << 20)
try:
    command = [sys.executable, "-c", "from fedstride.cli import main; main()", "simulate"]
    more = ["job.toml", "--state=state", "--threads=1", "--ray", cluster.address]
    status = subprocess.run(command + more).returncode
finally:
    cluster.shutdown()
sys.exit(status)'
"""
NOTING_ITS_NODE = """
class Noting(Net):
    def train_data(self, site):
        import ray
        if ray.is_initialized():
            (Path({nodes!r}) / ray.get_runtime_context().get_node_id()).touch()
            assert not Path("other").exists()
        assert site.data.read_text() == str(site.index)
        return super().train_data(site)
"""


@pytest.mark.slow
def test_a_ray_cluster_of_two_nodes_gives_the_same_result(tmp_path, tmp_path_factory):
    # Ray listens on every interface and probes cloud addresses, so it gets a network of its own.
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("ip") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("needs network namespaces, and iproute2")
    nodes, home = tmp_path_factory.mktemp("nodes"), tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    workers = {"per_round": 3, "data": [f"{index}.txt" for index in range(5)]}
    with Federation(tmp_path / "ray") as remote, Federation(tmp_path / "here") as local:
        for fed in (remote, local):
            fed.job("Net", 4, 5, workers=workers, algorithm={"name": "scaffold"}, **COMPRESSED)
            job, source = fed.folder / "job.toml", NOTING_ITS_NODE.format(nodes=str(nodes))
            job.write_text(job.read_text().replace(f"{TASKS}:Net", "task.py:Noting"))
            (fed.folder / "task.py").write_text(TASKS.read_text() + source)
            for index in range(5):
                (fed.folder / f"{index}.txt").write_text(str(index))
        local.simulate("--processes=1").succeeds()
    (remote.folder / ".gitignore").write_text("*.txt")
    invite(CoordinatorFolder(remote.folder / "other"), "a", Address.parse(remote.advertised), 1)
    scratch = Path(tempfile.mkdtemp())  # short, for the sake of Ray's socket names
    environment = {"HOME": str(home), "RAY_TMPDIR": str(scratch), "RAY_USAGE_STATS_ENABLED": "0"}
    try:
        result = subprocess.run(
            [*isolated, "sh", "-c", ON_TWO_NODES.format(python=sys.executable)],
            cwd=remote.folder,
            env=os.environ | environment | {"RAY_worker_niceness": "0"},
            capture_output=True,
            text=True,
            check=False,
        )
    finally:
        shutil.rmtree(scratch)
    assert result.returncode == 0, result.stderr
    assert len(list(nodes.iterdir())) == 2
    assert without_times(remote) == without_times(local)
