"""Links that cut, stall, delay and forget."""

import pytest

from fedstride.common import limits
from fedstride.common.storage.blobs import CHUNK
from tests.support.faults import override
from tests.support.federation import Federation, free_port


@pytest.mark.parametrize("direction", ["up", "down"])
def test_transfers_resume_where_they_broke(fed, proxy, undisturbed, direction):
    # No connection lives to carry the model's 2.3 chunks, so starting again would never end.
    proxy.cut_after = {direction: CHUNK * 7 // 4}
    proxy.bytes_per_second = 16e6
    coordinator, workers = fed.standard_job(lease=30).coordinator(), fed.workers()
    for process in (coordinator, *workers):
        process.succeeds()
    assert proxy.cuts >= 8
    assert fed.outcome() == undisturbed.outcome()


def test_a_stalled_link_is_given_up_and_made_again(fed, proxy, undisturbed):
    hold = fed.standard_job().hold("site-0", 2)
    coordinator, workers = fed.coordinator(), fed.workers()
    fed.until_held(hold)
    proxy.stall()
    hold.unlink()
    for worker in workers:
        worker.says("lost the coordinator")
    proxy.resume()
    for process in (coordinator, *workers):
        process.succeeds()
    assert fed.outcome() == undisturbed.outcome()
    assert fed.trainings("site-0") == 4


@pytest.mark.parametrize(("width", "connections"), [(100, 2), (10_000, 5)])
def test_among_many_sites_only_a_large_update_costs_a_connection(fed, proxy, width, connections):
    coordinator = fed.job("Bowl", 3, 1, options={"width": width}).coordinator()
    coordinator.says("listening")
    fed.worker("a", setup=override(limits, "TRANSFERS", 0)).succeeds()
    assert proxy.connections == connections  # one enrols, and one carries the heartbeats


def test_a_slow_link_costs_no_lease(fed, proxy):
    proxy.delay, proxy.bytes_per_second = 0.05, 16e5  # so each transfer outlasts the lease
    fed.job("Bowl", 1, 2, options={"width": 300_000}, workers={"lease": 2, "quorum": 1})
    coordinator, _ = fed.coordinator(), fed.workers()
    coordinator.succeeds()
    assert fed.lines()[0]["workers"] == ["site-0", "site-1"]


def test_a_brief_disconnection_does_not_change_who_is_chosen(fed, proxy, tmp_path):
    job = {"task": "Held", "rounds": 6, "count": 4, "workers": {"per_round": 2, "quorum": None}}
    holds = [fed.job(**job).hold(f"site-{index}") for index in range(4)]
    coordinator, _ = fed.coordinator(), fed.workers()
    fed.until(lambda: any(hold.read_text() for hold in holds))
    proxy.cut()
    for hold in holds:
        hold.unlink()
    coordinator.succeeds()
    with Federation(tmp_path / "calm") as calm:
        calm.job(**job).run().succeeds()
    assert fed.outcome() == calm.outcome()


def test_idle_connections_outlive_a_forgetful_nat(fed, proxy):
    proxy.idle_limit = 2.5
    hold = fed.job("Held", 2, 1, workers={"lease": 3}).hold("site-0", 2)
    coordinator, [worker] = fed.coordinator(), fed.workers()
    fed.until_held(hold)
    connections, since = proxy.connections, proxy.writes
    fed.until(lambda: proxy.writes > since + 45)  # some six seconds of pings and heartbeats
    hold.unlink()
    coordinator.succeeds()
    assert (proxy.connections, proxy.cuts) == (connections, 0)
    assert "lost the coordinator" not in worker.succeeds().stderr


def test_loopback_ignores_a_web_proxy(fed):
    nowhere = {"https_proxy": f"http://127.0.0.1:{free_port()}"}
    fed.job("Bowl", 1, 1).run(environment=nowhere).succeeds()
