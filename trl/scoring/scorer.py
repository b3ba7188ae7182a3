"""What the scorers of tokens and of sequences have in common: which models share, and when a pass runs."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.logging import get_logger
from accelerate.utils import gather_object
from torch import nn
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from ..models.noise import noisy_module
from ..models.resharding import reshard
from ..prefix.model import PrefixModel
from ..prefix.self_check import check_tree, failure
from ..prefix.support import fallback_reason, is_sharded, without_adapters
from .budget import Costs
from .passes import Head, Passes, Row
from .schedule import plan
from .step import Batch, Step


logger = get_logger(__name__)

COMPUTED_FRACTION = "sharing/computed_fraction"
# A pass is laid out before its batches arrive, and their losses are worked out later than the trainer asks for them.
_MUST_BE_THE_TRAINERS_OWN = (
    "training_step",
    "_prepare_inputs",
    "compute_loss",
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
)


class _NoBackwardPass(Exception):
    """Leaves `Trainer.training_step` before its backward pass, which DeepSpeed cannot run without any gradient."""


def overridden_method(trainer: object, base: type) -> str | None:
    """A method that a subclass of `base` has replaced, and that passes depend on."""
    added = [vars(each) for each in type(trainer).__mro__ if each not in base.__mro__]
    return next((name for name in _MUST_BE_THE_TRAINERS_OWN if any(name in methods for methods in added)), None)


def in_passes(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the `compute_loss` of a trainer that has a `_scorer`."""

    @wraps(compute_loss)
    def compute_loss_of_the_pass(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return trainer._scorer.loss(partial(compute_loss, trainer, *args, **kwargs))

    return compute_loss_of_the_pass


def _log_fallback(why: str) -> None:
    logger.warning(f"share_prompts: off{why}.")


def _gather_head_with_model(model: Any) -> None:
    """
    A fused head reads its weight without calling its layer. ZeRO-3 notices that only if it finds the weight sharded,
    and otherwise does not gather it for the backward pass. After the self-check, it may have been prefetched.
    This must come before any forward pass, since ZeRO-3 then expects the same weights in each.
    """
    import deepspeed

    head = without_adapters(model).get_output_embeddings()
    for weight in head.parameters() if head is not None else ():
        if weight.requires_grad:
            deepspeed.zero.register_external_parameter(model, weight)


def appending_to(metrics: dict[str, dict[str, list[float]]]) -> Callable[[str, str, float, int], None]:
    """A `record` for a trainer that logs the means of such lists."""
    return lambda mode, key, value, weight: metrics[mode][key].append(value)


class Scorer:
    """
    Runs a trainer's models, on a tree of tokens wherever that is exact and on the padded batch elsewhere.

    Args:
        args ([`~transformers.TrainingArguments`]):
            Configuration of the run, with `share_prompts` and `token_budget`.
        accelerator ([`~accelerate.Accelerator`]):
            Accelerator of the run.
        record (`Callable[[str, str, float, int], None]`):
            Takes a mode (`"train"` or `"eval"`), a key, a sample of its mean, and that sample's weight.
        model (`torch.nn.Module`):
            Model being trained. Its mode is the trainer's.
        overridden (`str`, *optional*):
            What [`overridden_method`] has found.
    """

    def __init__(
        self,
        args: Any,
        accelerator: Accelerator,
        record: Callable[[str, str, float, int], None],
        model: nn.Module,
        overridden: str | None = None,
    ) -> None:
        self.args, self.accelerator, self.record, self.model = args, accelerator, record, model
        self.why_batch_by_batch = overridden and f"this subclass's own `{overridden}`"
        if "lomo" in args.optim:
            self.why_batch_by_batch = "an optimizer that steps in every backward pass"
        self._shared: dict[nn.Module, PrefixModel] = {}
        self._costs: dict[PrefixModel, Costs] = {}
        self._unchecked: dict[nn.Module, str] = {}  # with what the log calls each
        self._step: Step | None = None
        self._batches_left = 0  # of the optimizer step
        self._is_in_training_step = self._has_run_padded = False

    def head_fallback_reason(self, model: nn.Module) -> str | None:
        return None

    def share(self, model: nn.Module, name: str = "") -> None:
        """Decide how `model` will run, and log it. `name` is for any model but the one being trained."""
        if not self.args.share_prompts:
            return
        noisy = noisy_module(model) if model is self.model else None  # the others are in evaluation mode
        subject = f" for {name}" if name else ""
        # Warnings, because Python shows nothing lower by default, and the paths differ severalfold in speed.
        if reason := fallback_reason(model, self.args, noisy) or self.head_fallback_reason(model):
            return _log_fallback(f"{subject}, because {reason}")
        shared, engine = PrefixModel(model), self.accelerator.distributed_type
        if is_deepspeed_zero3_enabled():
            # It gathers weights for each call of a layer, and each process's tree makes its own number of calls.
            # Marked as a leaf, a layer that is called by keyword would have its gradients reduced before they exist.
            if shared.recurrent_layers:
                return _log_fallback(f"{subject}, because ZeRO-3 shards its recurrent layers. ZeRO-2 shares")
            _gather_head_with_model(model)
        self._shared[model] = shared
        self._costs[shared], self._unchecked[model] = Costs.of(shared, self.args), subject
        is_in_place = all(weight.device.type == self.args.device.type for weight in model.parameters())
        if is_in_place and engine not in (DistributedType.DEEPSPEED, DistributedType.FSDP) and not self.shared(model):
            return
        if name:
            logger.warning(f"share_prompts: on{subject}.")
        elif self.why_batch_by_batch:
            logger.warning(f"share_prompts: on, but only within a batch, because of {self.why_batch_by_batch}.")
        else:
            logger.warning("share_prompts: on, so a common prefix goes through the model once.")

    def shared(self, wrapped: nn.Module) -> PrefixModel | None:
        """`None` too for a model that a subclass has brought, such as a teacher, which nothing has checked."""
        if not self._shared:
            return None
        model = next((module for module in wrapped.modules() if module in self._shared), None)
        if model in self._unchecked:
            self._check(model, wrapped)
        return None if model is None else self._shared.get(model)

    def _check(self, model: nn.Module, wrapped: nn.Module) -> None:
        """A sharded model runs only inside its engine, whose backward pass is not ours to call."""
        subject, device, sharded = self._unchecked.pop(model), self.args.device, is_sharded(wrapped)
        with_gradient = model is self.model and not sharded
        check = partial(check_tree, self._shared[model], wrapped if sharded else model, device, with_gradient)
        with self.accelerator.autocast():
            reason = failure(model, device, check)
        reshard(model)  # vLLM's copy of the weights may be read next, from the shards
        if reason:
            self._stop_sharing(model, f"{subject}, because {reason}")

    def _stop_sharing(self, model: nn.Module, why: str) -> None:
        _log_fallback(why)
        del self._shared[model]
        self._step = None

    def log_padded_batch(self, unserved: Iterable[str]) -> None:
        if not self._has_run_padded:
            _log_fallback(f" for some batches, because this trainer does not share with {', '.join(sorted(unserved))}")
        self._has_run_padded = True

    def read(self, inputs: Any) -> Batch | None:
        """The rows of a batch from the trainer's loader, or `None` if it has more than text."""
        raise NotImplementedError

    def fetched(self, samples: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
        """Look ahead at what `Trainer.get_batch_samples` has returned."""
        self._step = None  # of a run that was interrupted
        self._batches_left = len(samples[0])
        if self.model in self._shared:
            self.expect(map(self.read, samples[0]))
        return samples

    def expect(self, batches: Iterable[Batch | None]) -> None:
        """Plan the passes of the next batches, unless an earlier plan covers the first. Call on every process."""
        if self._step is not None or self.why_batch_by_batch:
            return
        upcoming = list(batches)
        known = [batch for batch in upcoming if batch is not None]
        if known and len(known) == len(upcoming):
            budget = self.args.token_budget or max(batch.room for batch in known)
            costs = self._costs[self._shared[self.model]] if self.model in self._shared else None
            self._step = Step(self.accelerator, known, budget, costs)

    def training_step(
        self, training_step: Callable[..., torch.Tensor], model: nn.Module, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Call `Trainer.training_step` through this."""
        if self.model in self._unchecked:
            self.shared(model)
        self._is_in_training_step = True
        try:
            return training_step(model, *args, **kwargs)
        except _NoBackwardPass:
            return torch.zeros((), device=self.args.device)
        finally:
            self._is_in_training_step = False
            self._batches_left -= 1

    def loss(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        step = self._step
        if step is None or not self._is_in_training_step:
            return compute()
        loss = step.loss(compute)
        if step.has_ended:
            self._step = None
            if step.passes is not None:
                self._record(step.passes, sum(batch.padded_tokens for batch in step.batches))
        if loss is None or not loss.requires_grad:  # the loss of rows without an advantage is 0
            raise _NoBackwardPass
        return loss

    def needs_backward_pass(self) -> bool:
        """Whether the model needs one even if no row has a gradient."""
        if self._batches_left > 1:
            return False
        # An optimizer passes over a parameter without a gradient, but applies momentum and decay to one whose is 0.
        has_engine = self.accelerator.distributed_type != DistributedType.NO
        return has_engine or all(weight.grad is None for weight in self.model.parameters())

    @property
    def current_batch(self) -> int | None:
        """Among the expected batches, the one whose loss is being worked out."""
        return None if self._step is None else self._step.current

    def expected_rows(self) -> list[Row] | None:
        """The rows of the batch in training, if this call is the one that its gradient comes from."""
        if self._step is None or self._step.current is None or not torch.is_grad_enabled():
            return None
        return self._step.batches[self._step.current].rows

    def score(
        self, wrapped: nn.Module, head: Head, read: Callable[[], Batch], batch_size: int | None = None
    ) -> list[Row]:
        """
        A batch's rows with their scores, and then any row that stood in for them.

        Without a gradient, a pass holds as much as `batch_size` padded rows would.
        """
        if self._step is not None and self._step.passes is not None and self.expected_rows() is not None:
            return self._step.run(head, self.needs_backward_pass)
        batch, has_gradient = read(), torch.is_grad_enabled()
        batch_size = min(batch_size or len(batch.rows), len(batch.rows))
        is_cut = not has_gradient and (batch_size < len(batch.rows) or self.args.token_budget is not None)
        units = [[row] for row in batch.rows] if is_cut else [batch.rows]
        passes = Passes(units)
        budget = self.args.token_budget or batch.room * batch_size // len(batch.rows)
        demands, own = [passes.demand(budget, self._costs[self.shared(wrapped)])], 0  # type: ignore[index]
        if is_cut and self._talks_to_other_processes(wrapped):
            demands, own = gather_object(demands), self.accelerator.process_index
        passes.waiting.extend(plan(demands, own, range(len(units)), has_gradient))
        stand_ins = []
        while passes.waiting:
            stand_ins += passes.run_next(head)
        self._record(passes, batch.padded_tokens)
        return batch.rows + stand_ins

    def _talks_to_other_processes(self, wrapped: nn.Module) -> bool:
        return self.accelerator.num_processes > 1 and (wrapped not in self._shared or is_sharded(wrapped))

    def _record(self, passes: Passes, padded_tokens: int) -> None:
        mode = "train" if self.model.training else "eval"
        self.record(mode, COMPUTED_FRACTION, passes.computed_tokens / padded_tokens, padded_tokens)
