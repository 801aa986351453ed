"""What a task's digest covers, what a job may bring, and which jobs a queue starts."""

import hashlib

import pytest

from fedstride.common.job.bundle import Bundle
from fedstride.common.job.source import Source
from fedstride.common.job.sweep import parse_sweep, variants
from fedstride.coordinator.standing.queue import QueuedJob, now, startable

FILES = {
    "task.py": "import numpy\ndef f():\n    from parts.net import width\n    return 'a'\n",
    "parts/__init__.py": "",
    "parts/net.py": "from . import sizes\nwidth = sizes.n\n",
    "parts/sizes.py": "n = 1\n",
    "unused.py": "x = 1\n",
}


def digest(folder, changes, main="task.py"):
    for name, text in (FILES | changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return Source.of(f"{main}:T", folder).digest


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        ({"parts/sizes.py": '\ufeff"""Sizes."""\r\n\r\nn=1  # one\r\n'}, True),
        ({"task.py": FILES["task.py"].replace("'", '"').replace("    ", "\t")}, True),
        ({"unused.py": "x = 2"}, True),
        ({"parts/sizes.py": "n = 2"}, False),
        ({"parts/__init__.py": "n = 2"}, False),
        ({"numpy.py": ""}, False),
    ],
)
def test_a_digest_is_of_the_code_that_is_imported(tmp_path, changes, is_same):
    assert (digest(tmp_path / "a", {}) == digest(tmp_path / "b", changes)) == is_same


def test_a_digest_is_of_plain_code_and_so_the_same_under_every_python(tmp_path):
    expected = hashlib.sha256(b"('T', ['from a import b'], [])").hexdigest()
    assert digest(tmp_path, {"task.py": "from a import (b,)  # c"}) == expected


def test_the_tasks_file_may_have_any_name(tmp_path):
    assert digest(tmp_path, {}) == digest(tmp_path, {"ours.py": FILES["task.py"]}, "ours.py")


@pytest.mark.parametrize(
    "name", ["task/../x.py", "/task/x.py", "task/x.pyc", "task/.a/x.py", "x.py"]
)
def test_a_job_brings_only_source_files_within_its_folder(name):
    for given in (
        {"task": f"{name}:T", "files": {}},
        {"task": "task/x.py:T", "files": {name: b""}},
    ):
        with pytest.raises(ValueError, match="pattern"):
            Bundle(**given)


def test_a_job_waits_for_earlier_ones_that_share_a_site():
    sites = {"ab": ["a", "b"], "bc": ["b", "c"], "c": ["c"], "d": ["d"], "all": None, "e": ["e"]}
    jobs = [QueuedJob(name=name, number=1, sites=sites[name], submitted=now()) for name in sites]
    assert [job.name for job in startable(jobs, [])] == ["ab", "d"]
    jobs[0].end("cancelled")
    assert [job.name for job in startable(jobs, jobs[:1])] == ["d"]  # it has not yet let go
    assert [job.name for job in startable(jobs, jobs[3:4])] == ["bc"]


def test_a_sweep_names_its_jobs_by_their_values_or_else_by_number():
    sweep = parse_sweep(["local.lr=.5, 1", "algorithm.name=fedavg,stride"])
    assert variants("s", sweep)["s-0.5-stride"] == [
        {"local": {"lr": 0.5}},
        {"algorithm": {"name": "stride"}},
    ]
    assert list(variants("s", parse_sweep(["options.widths=[1, 2], [3]"]))) == ["s-1", "s-2"]
