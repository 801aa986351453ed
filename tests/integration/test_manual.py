"""The tutorial works as written, and the manual's links and paths lead somewhere."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.processes import wait_for

ROOT = Path(__file__).parents[2]
TRACKED = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
PAGES = [name for name in TRACKED if name.endswith(".md")]
FOLDERS = {name.split("/")[0] for name in TRACKED if "/" in name}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
DECIMAL = re.compile(r"\d+\.\d+")
UNSTABLE = re.compile(r"^[\d-]{10} [\d:]{8} |, [\d.]+ s$")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_and_their_anchors_exist(name):
    page = ROOT / name
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("name", PAGES)
def test_source_paths_exist(name):
    for path in re.findall(r"`([\w.-]+/[\w./-]*)`", prose(ROOT / name)):
        is_source = path.split("/")[0] in FOLDERS or path.endswith(".py")
        if is_source and "/data/" not in path:  # users put the examples' data there
            assert (ROOT / path).exists(), path


def test_pages_that_the_source_names_exist():
    command = ["git", "grep", "-IhoE", r"docs/[a-z/-]+\.md", "--", ":!*.md"]
    for path in subprocess.check_output(command, cwd=ROOT, text=True).split():
        assert (ROOT / path).exists(), path


def is_like(shown, printed):
    """Times may differ freely, and scores by a little, as they do between processors."""
    shown, printed = shown.rstrip(), printed.rstrip()
    if re.search(r"resuming after round 1\d$", shown):  # wherever the kill came
        return bool(re.search(r"resuming after round [1-9]\d$", printed))
    shown, printed = UNSTABLE.sub("", shown), UNSTABLE.sub("", printed)
    scores = [[float(each) for each in DECIMAL.findall(line)] for line in (shown, printed)]
    is_same_text = DECIMAL.split(shown) == DECIMAL.split(printed)
    return is_same_text and scores[1] == pytest.approx(scores[0], abs=0.02)


def shows(shown, printed):
    """Whether each line that is shown was printed, in that order."""
    rest = iter(printed.splitlines())
    lines = [line for line in shown.splitlines() if line != "..."]
    return all(any(is_like(line, each) for each in rest) for line in lines)


@pytest.fixture
def shell(tmp_path):
    """Runs commands in one bash, which any failure ends, and returns what they print."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    output, done = tmp_path / "output", tmp_path / "done"
    bash = subprocess.Popen(
        ["bash", "-e"],
        stdin=subprocess.PIPE,
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        text=True,
        start_new_session=True,
    )

    def run(commands):
        done.unlink(missing_ok=True)
        print(f"{{\n{commands}}} < /dev/null &> output; touch done", file=bash.stdin, flush=True)
        wait_for(lambda: done.exists() or bash.poll() is not None, 120, output.read_text)
        assert done.exists(), commands + output.read_text()
        return output.read_text()

    with bash:
        yield run
        with suppress(ProcessLookupError):
            os.killpg(bash.pid, signal.SIGKILL)


# Each step has its own limit. Together they import torch seven times, which is slow on a busy host.
@pytest.mark.timeout(400)
def test_the_tutorial_prints_what_it_shows(shell):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = (ROOT / "docs/tutorial.md").read_text().replace(":7600", f":{port}")
    commands = printed = ""
    for language, block in BLOCK.findall(text):
        if language == "sh":
            commands, printed = block, shell(block)
        elif commands == "fedstride status --state hub\n":  # the page says to wait first
            again = f"sleep 1; {commands}"  # with a pause, to leave the cores to the workers
            wait_for(lambda shown=block, asked=again: shows(shown, shell(asked)), 120)
        else:
            assert shows(block, printed), f"{commands}printed:\n{printed}\nand not:\n{block}"
    assert printed == "identical\n"
    shell('for worker in $(jobs -p); do wait "$worker"; done\n')
