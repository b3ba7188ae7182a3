"""Runs whose results must not depend on the engine or the number of processes. Each returns what it observed."""

import os
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.tensor import DTensor

import trl

from . import agent
from .reward_training import pair_rows, reward_trainer
from .scripted_training import make_trainer
from .tiny_models import EOS, as_text, short_run, tiny_tokenizer
from .vllm_stand_in import vllm_stand_in


PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
ROWS = 12  # three groups of four, so that on two processes one group spans both
ENDS = [EOS, 7, 8]


@cache
def allow_fsdp_on_cpu():
    """Accelerate picks FSDP only for accelerators, and plain DDP otherwise. PyTorch's FSDP2 itself runs on a CPU."""
    choose_engine = AcceleratorState.__init__

    def choose_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        choose_engine(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = choose_fsdp


def engine_settings(engine):
    settings = {"use_cpu": True, "ddp_backend": "gloo" if engine else None}
    if engine == "fsdp2":
        allow_fsdp_on_cpu()
        # On a CPU, a full state dict has tensors that safetensors cannot write.
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    if engine and engine.startswith("zero"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
        import deepspeed

        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)  # or ZeRO-3 takes the world size for 1
        automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
        settings["deepspeed"] = dict.fromkeys([*automatic, "gradient_clipping"], "auto") | {
            # Without the threshold, ZeRO-3 would keep such small parameters whole.
            "zero_optimization": {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 0},
            "zero_allow_untested_optimizer": True,
        }
    return settings


def engine_of(trainer):
    wrapped = trainer.model_wrapped
    if type(wrapped).__name__ == "DeepSpeedEngine":
        return f"zero{int(wrapped.zero_optimization_stage())}"
    if isinstance(next(wrapped.parameters()), DTensor):
        return "fsdp2"
    return "ddp" if isinstance(wrapped, torch.nn.parallel.DistributedDataParallel) else None


def observe(trainer, **more):
    parameters = dict(trainer.model.named_parameters())
    gathered = nullcontext()
    if engine_of(trainer) == "zero3":
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(parameters.values()))
    with gathered:
        weights = {
            name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for name, p in parameters.items()
        }
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(("time", "per_second", "computed_fraction"))}
        for entry in trainer.state.log_history[:-1]
    ]
    fractions = [entry.get("sharing/computed_fraction", 1) for entry in trainer.state.log_history if "loss" in entry]
    return {"engine": engine_of(trainer), "weights": weights, "logs": logs, "computed_fractions": fractions, **more}


def numbered_prompts(numbers):
    return Dataset.from_list([{"prompt": as_text([5] * (n % 7) + [n]), "number": n} for n in numbers])


def policy_trainer(
    kind, model, engine, scripted=True, flat=(), lora=False, judge=None, compute_metrics=None, **config
):
    """A row's completion and reward depend only on its prompt and its place in the group."""

    def places(rows):
        return [(trainer.accelerator.process_index * rows + row) % 4 for row in range(rows)]

    class Trainer({"grpo": trl.GRPOTrainer, "rloo": trl.RLOOTrainer}[kind]):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            if scripted == "first token":  # the model goes on from it
                firsts = [[50 + place] for place in places(len(prompt_ids))]
                output = super()._generate_single_turn(list(map(list.__add__, prompt_ids, firsts)), *args, **kwargs)
                completions = list(map(list.__add__, firsts, output[0] if kind == "grpo" else output))
                return (completions, None, None) if kind == "grpo" else completions
            if not scripted:
                return super()._generate_single_turn(prompt_ids, *args, **kwargs)
            rows = zip(prompt_ids, places(len(prompt_ids)), strict=True)
            completions = [[ids[-1] + 1] * ((ids[-1] + place) % 5) + [50 + place, EOS] for ids, place in rows]
            return (completions, None, None) if kind == "grpo" else completions

    def reward(number, **kwargs):
        rows = zip(number, places(len(number)), strict=True)
        return [n % 3 / 2 + (0 if n in flat else place**2 / 4) for n, place in rows]

    extras = {"train_dataset": numbered_prompts(range(10, 22)), "eval_dataset": numbered_prompts(range(30, 35))}
    extras |= {"reward_funcs": reward, "peft_config": LoraConfig(target_modules="all-linear") if lora else None}
    extras["compute_metrics"] = compute_metrics
    if judge:
        extras |= {"reward_funcs": [reward, judge], "reward_processing_classes": [None, tiny_tokenizer()]}
    defaults = {"per_device_train_batch_size": ROWS // PROCESSES, "per_device_eval_batch_size": ROWS // PROCESSES}
    defaults |= {"shuffle_dataset": False, "beta": 0.0, "max_steps": 3, "activation_checkpointing": True}
    config = defaults | engine_settings(engine) | config
    trainer = make_trainer(kind, model, trainer_class=Trainer, script=None, trainer_kwargs=extras, **config)
    return trainer


def scripted_training(kind, model, engine, **config):
    trainer = policy_trainer(kind, model, engine, **config)
    trainer.train()
    return observe(trainer, skip_zero_advantage=trainer._scorer.skips_flat_rows)


def reward_training(model, engine):
    config = {"per_device_train_batch_size": 4 // PROCESSES, "per_device_eval_batch_size": 4 // PROCESSES}
    config |= {"train_sampling_strategy": "sequential", "eval_strategy": "steps", "activation_checkpointing": True}
    extras = {"eval_dataset": Dataset.from_list(pair_rows(5))}
    trainer = reward_trainer(model, pair_rows(8), trainer_kwargs=extras, **config, **engine_settings(engine))
    trainer.train()
    return observe(trainer)


def training_in_passes(kind, model, engine, **config):
    """At batch 1, with a prefix that every pass but the first and the last carries. The processes' prompts differ."""
    lengths = {number: 2 if number // 2 % 2 else 14 for number in range(10, 22)}
    rows = [{"prompt": as_text([*range(20, 60), n, *[7] * length, n]), "number": n} for n, length in lengths.items()]
    config |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16 // PROCESSES, "max_steps": 2}
    if kind in ("reward", "dpo"):
        pairs = Dataset.from_list(
            [pair | {"prompt": rows[place % 12]["prompt"] + " "} for place, pair in enumerate(pair_rows(32))]
        )
        config |= {"train_sampling_strategy": "sequential", "activation_checkpointing": True, "token_budget": 100}
        config |= engine_settings(engine)
        if kind == "reward":
            trainer = reward_trainer(model, pairs, **config)
        else:
            trainer = trl.DPOTrainer(model, args=short_run(trl.DPOConfig, **config), train_dataset=pairs)
    else:
        trainer = policy_trainer(kind, model, engine, **config)
        trainer.train_dataset = Dataset.from_list(rows)
    trainer.train()
    return observe(trainer)


def greedy_training(kind, model, engine, only_evaluate=False, **config):
    """The model's own completions, which end at different times on the two processes."""
    settings = {"generation_kwargs": {"do_sample": False, "eos_token_id": ENDS}, "max_completion_length": 30}
    trainer = policy_trainer(kind, model, engine, scripted="first token", max_steps=2, **settings, **config)
    trainer.eos_token_ids = ENDS
    metrics = trainer.evaluate() if only_evaluate else trainer.train().metrics
    length = metrics.get("eval_completions/mean_length")
    return observe(trainer, loops=trainer._grouped_generation._logged, length=length)


def generation_by_length(model, engine):
    """The first process has prompts of two lengths, and the second of one."""
    trainer = policy_trainer(
        "grpo", model, engine, scripted=False, top_k=1, max_completion_length=4, ds3_gather_for_generation=False
    )
    trainer.evaluate()  # which sets the engine up
    prompts = [[5, 6], [7, 8]] if trainer.args.process_index else [[5, 6], [7, 8, 9]]
    return prompts, trainer._generate_single_turn(prompts, None, 1)[0]


def tools_on_one_process(model, engine):
    """The model really generates each turn, and the first process's replies are then replaced by calls."""

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            output = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            return output if self.args.process_index else agent.calls_the_tool_it_is_shown(self, prompt_ids)

    config = {"per_device_train_batch_size": 4, "max_completion_length": 200, "beta": 0.0, "max_steps": 1}
    config |= {"generation_kwargs": {"max_new_tokens": 3}} | engine_settings(engine)
    trainer = make_trainer(
        "grpo", model, trainer_class=Trainer, script=None, trainer_kwargs=agent.setup(model), **config
    )
    agent.RESULTS.clear()
    trainer.train()
    return {"engine": engine_of(trainer), "results": list(agent.RESULTS)}


def vllm_training(kind, model, engine, mode):
    with vllm_stand_in(model, mode) as (stand_in, settings):
        settings |= {"max_completion_length": 4, "dynamic_sampling": True, "flat": (10, 14, 15), "max_steps": 2}
        settings |= {"eval_strategy": "steps", "num_generations_eval": 2, "temperature_eval": 0}
        trainer = policy_trainer(kind, model, engine, scripted=False, **settings)
        trainer.train()
    return observe(trainer, synced=stand_in.model.state_dict())


def resumed_training(kind, model, engine, folder):
    """A whole run, and one that resumes it in the middle of a generation batch."""
    config = {"scripted": False, "max_completion_length": 4, "num_iterations": 2, "max_steps": 5, "flat": (10, 14)}
    config |= {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "dynamic_sampling": True}
    config |= {"output_dir": str(folder), "save_steps": 3, "optim": "adamw_torch", "learning_rate": 1e-3}
    runs = []
    for checkpoint in (None, str(folder / "checkpoint-3")):
        trainer = policy_trainer(kind, model, engine, save_strategy="no" if checkpoint else "steps", **config)
        trainer.train(resume_from_checkpoint=checkpoint)
        runs.append(observe(trainer))
    return {"engine": runs[1]["engine"], "whole": runs[0]["weights"], "resumed": runs[1]["weights"]}


def training_with_a_bad_reward_on_one_process(model, engine):
    trainer = policy_trainer("grpo", model, engine)
    trainer.reward_funcs[0] = lambda prompts, **_: [[0.0, float("inf")][trainer.args.process_index]] * len(prompts)
    trainer.train()


def call(function, **job):
    return function(**job)
