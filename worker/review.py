"""What a site's owner is shown of a job that waits for approval."""

import difflib
import json
from collections.abc import Iterator, Mapping
from importlib.util import decode_source
from typing import Any

from pydantic import BaseModel

from fedstride.common.job.schema import BUILT_IN, Recipe
from fedstride.worker.approval import Approvals, Request


class Review(BaseModel):
    digest: str
    name: str
    task: str
    origin: str
    files: list[str]
    data: str | None
    settings: dict[str, Any]
    leaves: list[str]
    changes: list[str]
    """Since the last approval: each setting, and then a diff of the code."""

    @classmethod
    def of(cls, request: Request, approvals: Approvals) -> Review:
        origin = "this site's own" + ", adapted" * request.is_adapted
        if request.is_brought:
            has_files = request.source and request.source.files
            origin = f"brought by the job; read it in {approvals.for_review}"
            origin = origin if has_files else "built into fedstride"
        last = approvals.last_approved()
        return cls(
            digest=request.digest,
            name=request.name,
            task=request.task,
            origin=origin,
            files=list(_files(request)),
            data=request.data,
            settings=_settings(request),
            leaves=list(_leaves(Recipe.model_validate(request.recipe), request)),
            changes=list(_changes(last, request)),
        )

    def lines(self) -> Iterator[str]:
        yield f"The job {self.name} waits for approval.".replace("  ", " ")
        yield from ("", "What will run", f"  task: {self.task} ({self.origin})")
        yield from (f"  file: {name}" for name in self.files)
        yield f"  data: {self.data or 'no --data was given'}"
        yield from (f"  {key} = {json.dumps(value)}" for key, value in self.settings.items())
        yield from ("", "What will leave this site", *(f"  {line}" for line in self.leaves))
        yield from ("", "What has changed since the last approval")
        yield from (f"  {line}" for line in self.changes or ["nothing but the job's name and run"])
        yield from ("", f"To allow it: fedstride approve {self.digest[:16]} --state DIR")


def _leaves(recipe: Recipe, request: Request) -> Iterator[str]:
    privacy, local = recipe.privacy, recipe.local
    form = "masked, so that only the sum over sites is seen" if privacy.secure_aggregation else ""
    form = form or "which the coordinator sees"
    if request.describes:
        yield f"the columns' names and statistics, with no cell under this site's --floor, {form}"
        yield "for an exact model of a table, the sums of its gradient and Hessian over the rows"
    if request.rounds:
        yield f"the model's trained tensors, up to {request.rounds} times, {form}"
        if local.personal:
            yield f"but not the tensors that match {', '.join(local.personal)}"
    if guarantee := privacy.per_example:
        yield f"all of it noised here, to epsilon {guarantee.epsilon:g} for each example"
    if not privacy.is_differential:
        if request.rounds and recipe.algorithm.arguments().get("precondition"):
            yield f"a sketch of each layer's inputs, {form}"
        if request.rounds and recipe.algorithm.name not in BUILT_IN:
            yield f"any sums that the job's own algorithm asks for, {form}"
        yield "the numbers of examples and steps, and the mean of each loss and metric"
        scores = ", ".join(recipe.scores) or "any pooled scores that the task itself defines"
        yield f"counts and histograms of predictions, for {scores}, {form}"
    if local.baseline or local.finetune:
        yield "the same scores of the models that this site trains for itself"
    if local.cross_site:
        yield "this site's own model, to all other sites, if its worker has --allow-cross-site"
    yield "for a failure, its type and its place in the code"
    if request.shares_tracebacks:
        yield "and its text and traceback, which may quote data, as --share-tracebacks allows"
    if request.is_brought and request.source and request.source.files:
        yield "whatever the job's own code sends: it runs with all the rights of this worker"


def _settings(request: Request) -> dict[str, Any]:
    def flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            is_table = isinstance(value, dict) and value
            yield from flattened(value, f"{prefix}{key}.") if is_table else [(prefix + key, value)]

    return {"rounds": request.rounds} | dict(flattened(request.recipe, ""))


def _files(request: Request | None) -> dict[str, list[str]]:
    """Each file's lines, decoded as Python will decode them."""
    sources = request.source.files if request and request.source else {}
    return {name: _text(content).expandtabs().split("\n") for name, content in sources.items()}


def _text(content: bytes) -> str:
    try:
        return decode_source(content)
    except SyntaxError, ValueError:
        return content.decode(errors="backslashreplace")


def _changes(last: Request | None, request: Request) -> Iterator[str]:
    if not last:
        yield "everything: no job has been approved here yet"
    else:
        old, new = ({"task": x.task, "data": x.data} | _settings(x) for x in (last, request))
        for key in old | new:
            if (was := json.dumps(old.get(key))) != (now := json.dumps(new.get(key))):
                yield f"{key}: {was} -> {now}"
    before, after = _files(last), _files(request)
    for name in before | after if last or request.is_brought else ():
        labels = f"approved/{name}", f"pending/{name}"
        yield from difflib.unified_diff(
            before.get(name, []), after.get(name, []), *labels, lineterm=""
        )
