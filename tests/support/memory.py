"""Drives the run's state machine in memory. A model is a number, and a site a function of it."""

import math

from fedstride.common.errors import Halted
from fedstride.common.job.schema import Job
from fedstride.common.storage.blobs import Blob
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import TensorSpec
from fedstride.coordinator.rounds.assignments import Assignments
from fedstride.coordinator.rounds.round import Wait
from fedstride.coordinator.run import actions
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.scores import Scores
from fedstride.coordinator.run.state import AlgorithmState, Checkpoint, ModelState, RunState
from fedstride.proto import federation_pb2 as pb

MANIFEST = Manifest((TensorSpec(("w",), "float32", (1,), "trainable"),))
AVERAGE = 1000
"""Added to a round's number, it names that round's average."""


def blob(number):
    return Blob(4, f"{number:032x}")


class World:
    """`test(site, model)` and `holdout(model)` give scores; model t is the global of round t."""

    def __init__(self, sites=3, *, test=None, holdout=None, probe=None, averages=False, **keys):
        self.test, self.holdout, self.averages = test, holdout, averages
        self.probe = probe or (lambda site, model: 1.0)
        self.keys = {"task": "t.py:T", "rounds": 10} | keys
        self.keys["workers"] = {"count": sites} | keys.get("workers", {})
        self.names, self.time = [f"s{index}" for index in range(sites)], 0.0
        self.silent_from = {}
        """By name, the round from which a site sends heartbeats and nothing else."""
        self.lines, self.scored, self.published, self.failure = [], [], None, ""
        first = Checkpoint(round=0, blob=blob(0), scores=self._holdout(0))
        model = ModelState(manifest=blob(0), frozen=blob(0), checkpoints=[first])
        self.saved = RunState(run="r", job=Job(**self.keys).model_dump(), model=model)
        self.saved.metrics.lengths = {"trainable": 1.0, "buffer": 0.0}
        self.restart()

    def restart(self, **keys):
        """From the last commit."""
        self.keys |= keys
        job, self.state = (
            Job(**self.keys),
            RunState.model_validate_json(self.saved.model_dump_json()),
        )
        assignments = Assignments(job, self.state, MANIFEST, 4, has_tests=bool(self.test))
        self.run = Run(job, self.state, assignments)
        self.scheduler = self.run.scheduler
        return self

    def play(self, seconds=1000):
        """Until the run ends, or until so much time has passed. Returns the world."""
        outcome, until = None, self.time + seconds
        try:
            while action := self.run.advance(self.time, outcome):
                self.waiting = action.reason if isinstance(action, Wait) else ""
                outcome = self._answer() if self.waiting else self._perform(action)
                if self.time > until:
                    break
        except Halted as halt:
            self.failure = str(halt)
        return self

    def report(self, site, assignment):
        model = int(assignment.start.digest, 16)
        update = pb.Update(round_id=assignment.round_id, manifest_digest=MANIFEST.digest)
        if assignment.evaluate:
            update.test.update(self.test(site, model))
            update.test_examples = 10
        if assignment.train:
            update.examples, update.steps = 10, 1
            update.first_loss = update.train_loss = self.probe(site, model)
        elif assignment.probe and "loss" not in update.test:
            update.first_loss, update.probed_examples = self.probe(site, model), 10
        if not assignment.train:
            self.scored.append((site, model))
        return update

    def _answer(self):
        self.time += 0.25
        for site, name in enumerate(self.names):
            directive = self.scheduler.directive(name)
            heartbeat = pb.Heartbeat(ready=True, dismissed=directive.HasField("end"))
            self.scheduler.hear(name, site, heartbeat)
            if 0 < directive.assignment.round_id.round < self.silent_from.get(name, math.inf):
                update = self.report(site, directive.assignment)
                assert not self.scheduler.offer(name, update)
                self.scheduler.accept(name, update)

    def _perform(self, action):
        match action:
            case actions.Aggregate(closing=closing):
                number = closing.number
                served = blob(AVERAGE + number) if self.averages else None
                scores = self._holdout(number + AVERAGE * self.averages)
                made = Checkpoint(round=number, blob=blob(number), served=served, scores=scores)
                return actions.NextGlobal(made, None, None, AlgorithmState())
            case actions.Commit():
                history = self.state.metrics.history
                self.lines += history.new_rounds
                history.new_rounds, history.new_sites = [], []
                self.saved = self.state.model_copy(deep=True)
            case actions.Publish(checkpoint, scores):
                self.published, self.scores = int(checkpoint.model.digest, 16), scores
        return None

    def _holdout(self, model):
        return Scores.of_holdout(self.holdout(model) if self.holdout else {})
