"""Takes a site's test scores from a Hugging Face trainer's evaluation, on its first dataset."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import find_batch_size

from fedstride.common.errors import SharedError
from fedstride.joining.evaluation import Scorer
from fedstride.joining.trainers import named_means, replaced

_TIMINGS = "runtime", "samples_per_second", "steps_per_second", "model_preparation_time"
_REMEDY = "give Join an evaluate that yields them, as in: yield model(inputs), labels"


def evaluate_unseen(trainer: Any, ignore_keys: list[str] | None, scorer: Scorer) -> None:
    """Evaluate for the scorer alone, with no callback and no log."""
    evaluate = partial(type(trainer).evaluate, trainer, ignore_keys=ignore_keys)
    with (
        replaced(trainer, log=lambda *_, **__: None, control=copy.copy(trainer.control)),
        replaced(trainer.callback_handler, callbacks=[]),
    ):
        evaluate_watched(trainer, evaluate, scorer)


def evaluate_watched(trainer: Any, evaluate: Callable[[], Any], scorer: Scorer) -> Any:
    """Call `evaluate`, and give its batches and its means to the scorer."""
    step, first_loader = trainer.prediction_step, None

    def watch(model: Any, inputs: Any, *given: Any, **named: Any) -> Any:
        nonlocal first_loader
        if first_loader is None:
            first_loader = trainer.callback_handler.eval_dataloader
        if first_loader is not trainer.callback_handler.eval_dataloader:
            return step(model, inputs, *given, **named)
        batch, last = dict(inputs), dict[str, Any]()  # the step may take the labels out
        # From the model, since the step gives logits only to compute_metrics, and without names.
        with model.register_forward_hook(lambda _, __, output: last.update(output=output)):
            result = step(model, inputs, *given, **named)
        scorer.count(kept := _without_padding(trainer, find_batch_size(batch) or 1), batch)
        if scorer.tallier:
            outputs, targets = _outputs_and_targets(trainer, last.get("output"), batch)
            scorer.tallier.add(outputs[:kept], targets[:kept])
        return result

    with replaced(trainer, prediction_step=watch):
        results = evaluate()
    sets = trainer.eval_dataset
    prefix = f"eval_{next(iter(sets))}_" if isinstance(sets, dict) else "eval_"
    logged = {x.removeprefix(prefix): results[x] for x in results or () if x.startswith(prefix)}
    scorer.means = named_means({name: logged[name] for name in logged if name not in _TIMINGS})
    return results


def _without_padding(trainer: Any, size: int) -> int:
    """The examples of this batch that are not repeats, with which Accelerate fills a batch."""
    accelerator = trainer.accelerator
    state = accelerator.gradient_state
    if accelerator.num_processes > 1 and state.end_of_dataloader and state.remainder > 0:
        return int(min(max(state.remainder - accelerator.process_index * size, 0), size))
    return size


def _outputs_and_targets(trainer: Any, output: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The logits with their classes on axis 1, and the labels that they predict."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple) and len(output) == 2 and not output[0].ndim:
        output = output[1]  # after the loss
    labels = batch.get(trainer.label_names[0]) if len(trainer.label_names) == 1 else None
    if not (isinstance(output, Tensor) and isinstance(labels, Tensor)):
        raise SharedError(
            "The job has pooled scores, and the model's logits or their one tensor of labels "
            f"cannot be found. Return the logits under the key 'logits', or {_REMEDY}"
        )
    if output.ndim != 3 or output.shape[:2] != labels.shape[:2]:
        return output, labels
    if _shifts_labels(trainer):
        shifted = batch.get("shift_labels")
        output, labels = (output[:, :-1], labels[:, 1:]) if shifted is None else (output, shifted)
    elif _are_the_inputs(labels, batch.get("input_ids")):
        raise SharedError(
            "The job has pooled scores, and it is not known whether the model shifts its labels "
            f"against its logits, so {_REMEDY}"
        )
    return output.movedim(-1, 1), labels.movedim(-1, 1)


def _shifts_labels(trainer: Any) -> bool:
    """Whether each position predicts the next label. The trainer's own flag misses GPT-2."""
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()  # inside PEFT's
    names = {kind.__name__ for kind in type(model).__mro__}
    is_causal = not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    return is_causal or getattr(trainer, "_loss_shifts_labels", False)


def _are_the_inputs(labels: Tensor, inputs: Tensor | None) -> bool:
    """Whether the labels copy the inputs, as a causal model's do. A few may do so by chance."""
    if inputs is None or inputs.shape != labels.shape:
        return False
    known = labels != -100
    return bool(known.sum() > 2 * len(labels) and (labels == inputs)[known].all())
