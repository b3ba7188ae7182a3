"""GRPO's configuration as `trl eval` reads it: without all that only training uses."""

import math
import os
from dataclasses import dataclass, fields

from ..trainer.grpo_config import GRPOConfig


# They would load, shard, upload or refuse something for a run that never starts. Training's other options do nothing.
_BACK_TO_DEFAULT = {
    *("deepspeed", "fsdp", "fsdp_config", "parallelism_config", "auto_find_batch_size"),
    *("torch_compile", "torch_compile_backend", "torch_compile_mode", "lr_scheduler_type"),
    *("generation_batch_size", "gradient_accumulation_steps", "num_iterations", "dynamic_sampling", "sync_ref_model"),
    *("push_to_hub", "log_completions_hub_repo", "save_on_each_node", "enable_jit_checkpoint"),
    *("eval_strategy", "load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    *("dataloader_drop_last", "remove_unused_columns"),
}
_FIXED = {
    "beta": 0.0,  # no reference model
    "vllm_importance_sampling_correction": False,
    "skip_zero_advantage": False,  # or the log would speak of backward passes
    "log_completions": True,
    "num_completions_to_print": 0,
    "report_to": "none",
    "save_strategy": "no",
    # The smallest run that the trainer accepts, at any batch size.
    "max_steps": 1,
    "num_generations": 2,
    "steps_per_generation": 2,
}
_SHARDING_BY_LAUNCHER = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_PARALLELISM_CONFIG")


@dataclass
class EvalConfig(GRPOConfig):
    """Takes every option of [`GRPOConfig`], so that one YAML file serves both commands."""

    def __post_init__(self) -> None:
        if self.num_generations_eval is None:
            self.num_generations_eval = self.num_generations
        vars(self).update({each.name: each.default for each in fields(self) if each.name in _BACK_TO_DEFAULT})
        vars(self).update(_FIXED)
        for name in _SHARDING_BY_LAUNCHER:
            os.environ.pop(name, None)

        # A batch holds whole groups, which a file that was written for training alone has not seen to.
        if isinstance(generations := self.num_generations_eval, int) and generations > 0:
            step = generations // math.gcd(generations, int(os.environ.get("WORLD_SIZE", 1)))
            self.per_device_eval_batch_size = math.ceil(self.per_device_eval_batch_size / step) * step
        self.per_device_train_batch_size = self.per_device_eval_batch_size  # vLLM is sized by it
        super().__post_init__()
