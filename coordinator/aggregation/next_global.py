"""Makes the next global from a round's updates: the aggregate, the algorithm, then compression."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors.numpy import load_file, save

from fedstride.common.algorithm import Algorithm, Block, GlobalRound
from fedstride.common.errors import FedstrideError, users_code
from fedstride.common.job.schema import Job
from fedstride.common.loading import algorithm_factory
from fedstride.common.logs import log
from fedstride.common.storage.blobs import Blob, Bytes, Draft, drafting
from fedstride.common.tensors import deltas
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.dtypes import Array, is_floating, narrow, widen
from fedstride.common.tensors.packing import Packing, Span
from fedstride.common.tensors.sums import NO_SUMS, Sums
from fedstride.coordinator.aggregation.aggregator import Aggregator, Mean, Updates
from fedstride.coordinator.aggregation.algorithms import BUILT_IN
from fedstride.coordinator.aggregation.buffered import Buffered
from fedstride.coordinator.aggregation.private import MaskedMean
from fedstride.coordinator.aggregation.robust import ROBUST
from fedstride.coordinator.run.actions import Diverged, NextGlobal
from fedstride.coordinator.run.state import AlgorithmState, Checkpoint, Delta, RunState
from fedstride.coordinator.run.store import RunStore

# Round t weighs about t ** AVERAGE_POWER, so the average spans a run's last part at any length.
AVERAGE_POWER = 6


def aggregator_for(job: Job, updates: Updates) -> Aggregator:
    if job.workers.buffer:
        return Buffered(job, updates)
    if job.privacy.secure_aggregation:
        return MaskedMean(job, updates)
    kind = ROBUST[job.algorithm.aggregate] if job.algorithm.is_robust else Mean
    return kind(job, updates)


class GlobalUpdater:
    def __init__(
        self,
        job: Job,
        store: RunStore,
        state: RunState,
        packing: Packing,
        *,
        guesses_roles: bool = False,
    ) -> None:
        self._guesses_roles = guesses_roles
        self._store, self._state, self._packing = store, state, packing
        self._new_algorithm = users_code()(algorithm_factory(job.algorithm, BUILT_IN))
        self._codec = Codec.named(job.transport.compression, packing)
        algorithm, chosen = self._new_algorithm(), job.algorithm.average
        self._averages = algorithm.averages if chosen is None else chosen
        self.keeps_memory = type(algorithm).finish is not Algorithm.finish
        self.sums = NO_SUMS if job.privacy.is_differential else self._declared_sums(algorithm, job)
        declares = type(algorithm).declare_sums is not Algorithm.declare_sums
        if declares and job.privacy.is_differential and not algorithm.coarse_sums:
            log.warning("the algorithm gets no sums under differential privacy")

    def _declared_sums(self, algorithm: Algorithm, job: Job) -> Sums:
        algorithm.update_bytes = (self._codec or self._packing).size
        with users_code():
            shapes = algorithm.declare_sums({s.name: s.shape for s in self._packing.wide.tensors})
            coarse = {name: shapes[name] for name in shapes if name in algorithm.coarse_sums}
            if job.algorithm.is_robust and len(coarse) < len(shapes):
                log.warning("the algorithm gets no sums but coarse ones under robust aggregation")
            return Sums.of(coarse if job.algorithm.is_robust else shapes, coarse)

    def next_global(
        self, closing: GlobalRound, mean: Iterable[Bytes], updates: Sequence[Path] | None
    ) -> NextGlobal:
        """Saves the next global. `mean` comes in blocks; the algorithm may read any `updates`."""
        store, folder, previous = self._store, self._store.folder.checkpoints, self._state.algorithm
        start, algorithm = store.path(self._state.model.head.blob), self._new_algorithm()
        algorithm.numbers, algorithm.may_see_buffers = dict(previous.numbers), self._guesses_roles
        algorithm.arrays, algorithm.kept_arrays = (
            load_file(store.path(blob)) if blob else {}
            for blob in (previous.arrays, previous.kept_arrays)
        )
        with users_code():
            algorithm.prepare(closing)
        with ExitStack() as stack:
            new_draft = partial(drafting, folder, flush="later")
            kept = {name: stack.enter_context(new_draft()) for name in algorithm.keeps}
            earlier = {
                name: stack.enter_context(store.path(blob).open("rb"))
                for name, blob in previous.kept.items()
            }
            step = _AlgorithmStep(algorithm, closing, start, updates, earlier, kept)
            combines = type(algorithm).combine is not Algorithm.combine
            serves_other = self._averages or algorithm.looks_ahead
            served = stack.enter_context(new_draft()) if serves_other else None

            def pieces() -> Iterator[Bytes]:
                if not (served or combines):
                    yield from mean
                    return
                for span, piece, still in deltas.find_unmoved(self._packing, start, mean):
                    following = piece
                    if combines and span.role == "trainable":
                        following = deltas.restore(step.apply(span, piece), piece, still)
                    if served:
                        model = piece if algorithm.looks_ahead else following
                        average = self._average(span, model, closing.number)
                        served.add(deltas.restore(average, piece, still))
                    yield following

            blob, difference, residual = self._save(pieces())
        with users_code():
            algorithm.conclude(closing)
            arrays, kept_arrays = map(_packed, (algorithm.arrays, algorithm.kept_arrays))
        return NextGlobal(
            Checkpoint(round=closing.number, blob=blob, served=served.blob if served else None),
            difference,
            residual,
            AlgorithmState(
                kept={name: draft.blob for name, draft in kept.items()},
                numbers=algorithm.numbers,
                arrays=store.put(arrays) if arrays else None,
                kept_arrays=store.put(kept_arrays) if kept_arrays else None,
            ),
        )

    @np.errstate(all="ignore")
    def _average(self, span: Span, latest: Bytes, number: int) -> Bytes:
        if not (self._averages and is_floating(span.dtype) and number > 1):
            return latest
        earlier, values = self._store.path(self._state.model.head.model), widen(latest, span.dtype)
        lag = (number - 1) / (number + AVERAGE_POWER)
        move = deltas.move_of(span, earlier, latest)
        average = np.subtract(values, np.multiply(lag, move, out=move), out=move)
        return deltas.narrow_beside_infinities(average, span, earlier)

    def _save(self, pieces: Iterable[Bytes]) -> tuple[Blob, Delta | None, Blob | None]:
        """Saves the global or, under compression, the nearest that one difference reaches."""
        store, base = self._store, self._state.model.head.blob
        if not self._codec:
            return store.put(pieces), None, None
        residual = self._state.model.residual
        pending = store.path(residual) if residual else None
        difference, residual = self._codec.encode(store.path(base), pieces, pending, store.put)
        step = Delta(base=base, difference=store.put(difference), bits=self._codec.bits)
        blob = store.put(self._codec.apply(store.path(base), store.path(step.difference)))
        return blob, step, residual


def _packed(arrays: Mapping[str, Array]) -> list[Bytes]:
    contiguous = {name: np.array(each, order="C") for name, each in arrays.items()}
    return [save(contiguous)] if arrays else []


@dataclass
class _AlgorithmStep:
    """Shows the algorithm each trainable block in turn, and streams its state to and from disk."""

    algorithm: Algorithm
    closing: GlobalRound
    start: Path
    updates: Sequence[Path] | None
    earlier: Mapping[str, BinaryIO]
    kept: dict[str, Draft]

    @np.errstate(all="ignore")
    def apply(self, span: Span, piece: Bytes) -> Bytes:
        start, mean = span.values(self.start), widen(piece, span.dtype)
        is_masked = not np.isfinite(start).all()
        hide = partial(deltas.zero_at_infinities, start=start) if is_masked else np.asarray
        state = {name: self._state(name, start) for name in self.kept}
        updates = partial(self._single_updates, span, hide)
        block = Block(self.closing, hide(start), hide(mean), updates, state)
        with users_code():
            if (following := self.algorithm.combine(block)) is not mean:  # it may be used again
                following = np.array(following, start.dtype, order="C").reshape(start.shape)
        for name, draft in self.kept.items():
            draft.add(np.ascontiguousarray(block.kept[name], start.dtype).view(np.uint8).data)
        if not np.isfinite(widen(narrow(following, span.dtype), span.dtype)).all():
            raise Diverged("the algorithm's next global is not finite")
        if (following == 0).any():  # what did not move keeps its bits, since -0.0 + 0 is 0.0
            following = np.where(following == start, start, following)
        if not is_masked:
            return narrow(following, span.dtype)
        following = np.where(np.isfinite(start), following, mean)
        return deltas.narrow_beside_infinities(following, span, self.start)

    def _state(self, name: str, like: Array) -> Array:
        state = np.zeros_like(like)
        if name in self.earlier:
            state[:] = np.frombuffer(self.earlier[name].read(like.nbytes), like.dtype)
        return state

    def _single_updates(self, span: Span, hide: Callable[[Array], Array]) -> Iterator[Array]:
        if self.updates is None:
            raise FedstrideError(
                f"{type(self.algorithm).__name__} reads single updates, which this job's privacy "
                "or robust aggregation rules out."
            )
        return (hide(span.values(path)) for path in self.updates)
