"""Full disks, taken ports, second processes and signals."""

import errno
import os
import signal
import subprocess

import pytest

from fedstride.worker.folder import WorkerFolder


@pytest.fixture
def mount(fed):
    """Puts a small file system under a folder; call again to change its options."""
    mounted = set()

    def mount(folder, options):
        folder.mkdir(exist_ok=True)
        options = f"remount,{options}" if folder in mounted else options
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder]).returncode:
            pytest.skip("mounting needs root")
        mounted.add(folder)

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


def errors(process):
    return [line for line in process.stderr.splitlines() if line.startswith("error:")]


@pytest.mark.parametrize("size", ["1m", "5m", "11m"])
def test_the_coordinators_disk_fills(fed, undisturbed, mount, size):
    mount(fed.state, f"size={size}")
    workers = fed.standard_job().workers()
    full = fed.coordinator().fails(str(fed.state), "No space left on device", "nothing is lost")
    assert len(errors(full)) == 1
    mount(fed.state, "size=100m")
    for process in (fed.coordinator(), *workers):
        process.succeeds()
    assert fed.outcome() == undisturbed.outcome()


def test_a_workers_disk_fills(fed, undisturbed, mount):
    mount(fed.folder / "site-0", "size=4m")
    coordinator, (full, _) = fed.standard_job().coordinator(), fed.workers()
    assert len(errors(full.fails("site-0/globals", "No space left on device"))) == 1
    mount(fed.folder / "site-0", "size=100m")
    fed.worker("site-0").succeeds()
    coordinator.succeeds()
    assert fed.outcome() == undisturbed.outcome()


def test_a_read_only_state_folder(fed, mount):
    mount(fed.state, "size=10m")
    fed.job("Bowl", 1, 1).run().succeeds()
    mount(fed.state, "ro")
    assert len(errors(fed.run("--set", "rounds=2").fails("Read-only file system"))) == 1
    assert "done: 1 of 1" in fed.admin("status").succeeds().stdout
    mount(fed.state, "rw")
    fed.run("--set", "rounds=2").succeeds()


def test_a_taken_port(fed):
    fed.job("Bowl", 1, 1).coordinator().says("listening")
    fed.state = fed.folder / "second"
    second = fed.coordinator().fails(f"127.0.0.1:{fed.port}: the port is already in use")
    assert len(second.stderr.splitlines()) == 1


def test_a_second_process_on_a_state_folder(fed, undisturbed):
    hold = fed.standard_job().hold("site-0", 2)
    coordinator, _ = fed.coordinator(), fed.workers()
    fed.until_held(hold)
    for second in (fed.coordinator(), fed.run(), fed.worker("site-0"), fed.admin("rollback", 0)):
        second.fails("is in use by another process")
    fed.command("worker", "--task", fed.task, "--state", "state").fails("a coordinator's state")
    hold.unlink()
    coordinator.succeeds()
    assert fed.outcome() == undisturbed.outcome()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("command", ["run", "apart"])
def test_signals_stop_everything_cleanly(fed, command, number):
    hold = fed.job("Loaded", 3, 1).hold("site-0", 2)
    processes = [fed.run()] if command == "run" else [fed.coordinator(), fed.worker("site-0")]
    fed.until_held(hold)
    assert len(processes[-1].group()) >= 3  # with the DataLoader's
    for process in processes:
        # A terminal's Ctrl-C goes to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert process.wait() == 128 + number
        assert not process.group() and "Traceback" not in process.stderr
    assert fed.status().state == "stopped"


def test_a_lock_is_not_blamed_for_errors_under_it(tmp_path):
    (state := WorkerFolder(tmp_path)).create()
    with pytest.raises(OSError, match="other") as caught, state.locked(), state.editing():
        raise OSError(errno.EINVAL, "other")
    assert caught.value.filename is None
