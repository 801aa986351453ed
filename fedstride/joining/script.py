"""A script's part of a round, on the script's own thread: score the global, then train from it."""

import operator
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.seeds import derive
from fedstride.common.site import Site
from fedstride.joining.evaluation import Evaluate, Scorer, evaluate_script, site_evaluation
from fedstride.joining.hooks import StepHooks
from fedstride.joining.ranks import Ranks
from fedstride.joining.rewinding import rewinder
from fedstride.joining.session import RoundWork, weights_of
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.losses import Losses
from fedstride.worker.training.personal import load_inputs
from fedstride.worker.training.schedule import Schedule
from fedstride.worker.training.session import training_purpose


@dataclass(frozen=True)
class Round:
    """What the body of a script's loop is given."""

    number: int
    """From 1. It may skip rounds that this site is not chosen for, or repeat one."""
    rounds: int
    """The job's number of rounds."""
    site: Site
    seed: int
    """Derived from the job's seed, the round and the site. Seeding with it is up to the script."""
    options: dict[str, Any]
    is_own: bool
    """Whether this is after the last round, to fine-tune or to train the site's baseline."""
    is_withdrawn: Callable[[], bool] = field(repr=False)
    """Whether the round has gone on without this site. Every rank must ask, or none."""
    schedule: Schedule = field(repr=False)
    losses: Losses = field(default_factory=Losses, repr=False)

    @property
    def lr(self) -> float:
        """The job's learning rate at the round's middle step, for a script that follows it."""
        return self.lr_at(self.schedule.steps // 2)

    def lr_at(self, step: int) -> float:
        """The job's local.lr under its schedule and warm-up, at this step of the round, from 0."""
        return self.schedule.local.lr * self.schedule.factor(step)

    def report(self, loss: Tensor | float, examples: int = 1) -> None:
        """A batch's mean training loss. The round's is their mean, weighted by `examples`."""
        if not isinstance(loss, Tensor):
            loss = torch.tensor(loss, dtype=torch.float64, device="cpu")
        self.losses.add(loss, examples)


class Script:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        examples: int,
        steps: int,
        evaluate: Evaluate | None,
        test_examples: int | None,
    ) -> None:
        weights_of(model)  # so that a model that cannot travel is refused before enrolling
        _check_optimizer(optimizer, model)
        if evaluate is not None and not callable(evaluate):
            raise FedstrideError("join's evaluate must be a function, which is given the model.")
        self.model, self.hooks, self._evaluate = model, StepHooks(optimizer), evaluate
        self._examples = _count("examples", examples, least=0)
        self._steps = _count("steps", steps, least=min(self._examples, 1))
        if test_examples is not None:
            test_examples = _count("test_examples", test_examples, least=0)
        self._test_examples = test_examples
        self.rewind = rewinder([self.hooks.optimizer])
        """Called before the first round of each own model, so that it starts afresh."""
        self._has_warned = False

    def run_round(self, work: RoundWork, ranks: Ranks) -> Generator[Round, None, pb.Update]:
        """Score, and yield a Round to train. The model is left with the update, or the global."""
        assignment, weights = work.assignment, work.session.weights
        update = pb.Update(round_id=assignment.round_id, manifest_digest=weights.manifest.digest)
        load_inputs(weights, work.inputs)
        round_ = None
        if assignment.train and self._examples:
            # Rank 0's steps, since ranks with different betas would drift apart.
            round_ = _round(work, ranks.agree(self._steps), ranks)
        if assignment.evaluate:
            scorer = Scorer(work.session.recipe.scores, assignment.grid, ranks.are_several)
            if self._test_examples != 0:
                yield from self._score(scorer, round_)
            if found := site_evaluation(scorer, ranks):
                examples = self._test_examples or found.examples or self._examples
                found._replace(examples=examples).add_to(update)
                weights.refresh()
                load_inputs(weights, work.inputs)
        if round_:
            steps, hooks = round_.schedule.steps, work.session.hooks_for(assignment)
            if assignment.own.rounds[:1] == [round_.number]:
                self.rewind()
            self.hooks.begin(hooks, steps)
            with hooks.round(assignment, work.inputs, steps, self.hooks.optimizer):
                yield round_
            if not work.is_withdrawn():
                self._check_steps(round_.number, steps)
            update.first_loss, update.train_loss = round_.losses.first, round_.losses.mean()
            update.examples, update.steps = self._examples, steps
            update.defect = weights.refresh() or ""
        return update

    def _score(self, scorer: Scorer, round_: Round | None) -> Iterable[Round]:
        """Score the model. A subclass may first yield the round that will train from it."""
        if self._evaluate:
            evaluate_script(self.model, self._evaluate, scorer)
        return ()

    def _check_steps(self, number: int, declared: int) -> None:
        """Warn once if the steps are not as declared. A GradScaler may skip a few."""
        taken = self.hooks.taken
        if self._has_warned or declared / 2 < taken <= declared:
            return
        self._has_warned = True
        log.warning(
            "round %d: the optimiser took %d steps, but join was told steps=%d, so %s",
            number,
            taken,
            declared,
            "the rest had no momentum" if taken > declared else "most of the momentum was lost",
        )


def _round(work: RoundWork, steps: int, ranks: Ranks) -> Round:
    recipe, site = work.session.recipe, work.session.run_info.site
    number, rounds = work.assignment.round_id.round, work.session.run_info.rounds
    return Round(
        number=number,
        rounds=rounds,
        site=Site(site.name, None, site.index, site.count),
        seed=derive(recipe.seed, training_purpose(work.assignment), number, site.index),
        options=recipe.options,
        is_own=work.assignment.HasField("own"),
        is_withdrawn=lambda: bool(ranks.agree(work.is_withdrawn())),
        schedule=Schedule(recipe.local, rounds, number, steps),
    )


def _check_optimizer(optimizer: object, model: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise FedstrideError(f"join takes a torch.optim optimiser, not {type(optimizer).__name__}.")
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if not any(each.requires_grad and id(each) in stepped for each in model.parameters()):
        raise FedstrideError(
            "The optimiser given to join holds none of the model's trainable parameters."
        )


def _count(name: str, value: object, least: int) -> int:
    if not isinstance(value, SupportsIndex) or operator.index(value) < least:
        shown = value if isinstance(value, (int, float)) else f"a {type(value).__name__}"
        raise FedstrideError(f"join's {name} accepts a whole number, {least} or more, not {shown}.")
    return operator.index(value)
