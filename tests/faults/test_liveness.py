"""Workers that are slow, frozen, dead, early or late."""

import signal


def test_heartbeats_keep_a_slow_worker_in_the_round(fed):
    fed.job("Held", 1, 4, workers={"quorum": 2, "lease": 2})
    slow, frozen = fed.hold("site-0"), fed.hold("site-1")
    coordinator, workers = fed.coordinator(), fed.workers()
    fed.until_held(slow)
    fed.until_held(frozen)
    workers[1].signal(signal.SIGSTOP)
    # So a whole lease has passed since the slow one began, too.
    fed.until(lambda: fed.status().waiting_for == "round 1 is waiting for updates from site-0")
    assert fed.states()["site-1"] == "silent for over 2 s"
    slow.unlink()
    coordinator.succeeds()
    [line] = fed.lines()
    assert (line["workers"], line["missing"]) == (["site-0", "site-2", "site-3"], ["site-1"])


def test_without_a_quorum_the_round_says_who_it_waits_for(fed, undisturbed):
    hold = fed.standard_job().hold("site-1", 2)
    coordinator, workers = fed.coordinator(), fed.workers()
    fed.until_held(hold)
    workers[1].kill()
    hold.unlink()
    why = "round 2 has 1 of the 2 updates it needs, and is waiting for site-1 (silent for over 3 s)"
    coordinator.says(why)
    assert why in fed.admin("status").succeeds().stdout
    fed.worker("site-1").succeeds()
    coordinator.succeeds()
    assert fed.outcome() == undisturbed.outcome()


def test_a_worker_past_the_deadline_stops_training(fed):
    fed.job("Endless", 2, 2, workers={"quorum": 1, "deadline": 2})
    coordinator, (endless, _) = fed.coordinator(), fed.workers()
    coordinator.succeeds()
    assert "round 1 is over" in endless.succeeds().stderr
    assert [line["missing"] for line in fed.lines()] == [["site-0"]] * 2
    assert "went on without site-0 (past the deadline)" in coordinator.stderr


def test_replacements_keep_rounds_going(fed):
    fed.job("Held", 6, 4, workers={"per_round": 3, "quorum": 2})
    holds = [fed.hold(f"site-{index}") for index in range(4)]
    coordinator, workers = fed.coordinator(), fed.workers()
    fed.until(lambda: sum(bool(hold.read_text()) for hold in holds) == 3)
    leavers = [index for index, hold in enumerate(holds) if hold.read_text()][:2]
    for index in leavers:
        workers[index].signal(signal.SIGTERM)
        assert workers[index].wait() == 143
    for hold in holds:
        hold.unlink()
    coordinator.succeeds()
    others = [f"site-{index}" for index in range(4) if index not in leavers]
    assert [line["workers"] for line in fed.lines()] == [others] * 6


def test_workers_start_early_and_join_late(fed):
    hold = fed.job("Held", 3, 2).hold("site-0", 2)
    early = fed.workers()
    early[0].says("nothing listens on port")
    coordinator = fed.coordinator()
    fed.until_held(hold)
    late = fed.worker("site-2")
    coordinator.says("site-2 joined")
    hold.unlink()
    for process in (coordinator, late, *early):
        process.succeeds()
    assert [len(line["workers"]) for line in fed.lines()] == [2, 2, 3]


def test_round_1_says_who_has_not_joined(fed):
    fed.job("Bowl", 1, 3).coordinator()
    fed.worker("here")
    fed.invite("away")
    why = "1 of 3 workers have joined; waiting for away (not connected), 1 not yet invited"
    fed.until(lambda: fed.status().waiting_for == why)


def test_a_worker_that_stays_takes_the_next_job(fed):
    first = fed.job("Bowl", 1, 1).coordinator()
    worker = fed.worker("site-0", "--stay")
    first.succeeds()
    earlier, fed.state = fed.state, fed.folder / "next"
    fed.job("Bowl", 2, 1, options={"width": 5}).coordinator("--sites-from", earlier).succeeds()
    assert len(fed.model()["w"]) == 5 and len(fed.lines()) == 2
    worker.says("waiting for the next job", times=2)


def test_a_worker_stuck_in_its_task_cannot_keep_the_coordinator_up(fed):
    fed.job("Held", 1, 2, workers={"quorum": 1, "deadline": 1, "lease": 2}).hold("site-0")
    coordinator, (stuck, _) = fed.coordinator(), fed.workers()
    coordinator.succeeds()
    assert stuck.status is None
