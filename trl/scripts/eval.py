"""`trl eval`: GRPO's own evaluation of a model, a checkpoint or an adapter, without any training."""

import math
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import broadcast_object_list
from packaging.version import Version
from transformers import PrinterCallback, ProgressCallback

from trl import DatasetMixtureConfig, ModelConfig, TrlParser
from trl.checkpoints.run_folder import RunFolder
from trl.evaluation.comparison import Change, check_same_prompts, check_shared_rewards, compare
from trl.evaluation.prompts import fingerprints, load_prompts
from trl.evaluation.report import Progress, comparison_lines, result_lines, show
from trl.evaluation.result import Result, sampling_settings
from trl.evaluation.result_folder import COMPLETIONS, METRICS, save_result
from trl.scripts.eval_config import EvalConfig
from trl.scripts.grpo import GRPOScriptArguments, make_trainer


@dataclass
class EvalScriptArguments(GRPOScriptArguments):
    """
    Script arguments for `trl eval`, beside those of the GRPO training script.

    Args:
        compare_to (`str`, *optional*):
            Folder of an earlier result on the same prompts, to report the changes from.
    """

    compare_to: str | None = field(
        default=None,
        metadata={"help": "Folder of an earlier result on the same prompts, to report the changes from."},
    )


def main(script_args: EvalScriptArguments, args: EvalConfig, model_args: Any, dataset_args: Any) -> None:
    if not model_args.model_name_or_path:
        raise ValueError("Name the model, checkpoint or adapter to evaluate in `model_name_or_path`.")
    is_main, output_dir, compare_to = args.process_index == 0, Path(str(args.output_dir)), script_args.compare_to
    earlier = Result.read(compare_to) if is_main and compare_to else None
    dataset = load_prompts(script_args, dataset_args, args.seed)
    prompts, rows = fingerprints(dataset) if is_main else ([], [])
    if earlier and compare_to:
        check_same_prompts(earlier, prompts, compare_to)

    with ExitStack() as stack:
        # The trainer works in a folder of its own, so that nothing it writes can meet a training run's files.
        if is_main:
            output_dir.mkdir(parents=True, exist_ok=True)
            args.output_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="_evaluating_", dir=output_dir))
        (args.output_dir,) = broadcast_object_list([args.output_dir])
        splits = {script_args.dataset_train_split: dataset}
        trainer = make_trainer(script_args, args, replace(model_args, use_peft=False), dataset_args, splits)
        if earlier and compare_to:
            check_shared_rewards(earlier, trainer.reward_func_names, compare_to)
        metrics = _evaluate(trainer, dataset, Progress(len(rows), args) if is_main else None)

        if is_main:
            result = Result(
                model_args.model_name_or_path,
                sampling_settings(vars(model_args) | vars(script_args) | vars(args)),
                prompts,
                rows,
                trainer.reward_func_names,
                trainer.reward_weights.tolist(),
                args.pass_at_k or [],
                args.pass_threshold,
                trainer._evaluation.rewards,
            )
            changes, remarks = compare(earlier, result) if earlier else ({}, [])
            metrics |= _own_metrics(result, changes)
            (logged,) = RunFolder(args.output_dir).completion_files()
            folder = save_result(result, metrics, logged, Path(args.output_dir), output_dir)
            lines = result_lines(result, metrics, changes)
            lines += comparison_lines(earlier, changes, remarks) if earlier else []
            taken = "" if folder == output_dir else f", because {output_dir} holds an earlier result"
            show(["", *lines, "", f"Wrote {METRICS} and {COMPLETIONS} to {folder}{taken}."])
    if Version(transformers.__version__) >= Version("5.18.0"):
        trainer.end()


def _evaluate(trainer: Any, dataset: Any, progress: Progress | None) -> dict[str, Any]:
    for printer in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(printer)
    if progress is not None:
        trainer.add_callback(progress)
    # `Trainer` takes a prepared reward model for the policy, which would then run without mixed precision.
    trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
    trainer._evaluation.computes_loss = False
    metrics = trainer.evaluate(dataset)
    return {key: value for key, value in metrics.items() if key not in ("epoch", "eval_num_tokens")}


def _own_metrics(result: Result, changes: dict[str, Change]) -> dict[str, float]:
    metrics: dict[str, float] = {"prompts": len(result.prompts)}
    for name, (_, never, always) in result.solved().items():
        metrics |= {f"rewards/{name}/never_solved": never, f"rewards/{name}/always_solved": always}
    for key, change in changes.items():
        metrics |= {f"{key}_change": change.size, f"{key}_change_stderr": change.stderr}
    return {f"eval_{key}": value for key, value in metrics.items() if not math.isnan(value)}


def make_parser(prog: str | None = None) -> TrlParser:
    options: Any = (EvalScriptArguments, EvalConfig, ModelConfig, DatasetMixtureConfig)
    return TrlParser(options, prog=prog)


if __name__ == "__main__":
    from trl.scripts.option_names import check_option_names

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the drafts are removed
    parser = make_parser()
    check_option_names(parser)
    main(*parser.parse_args_and_config(fail_with_unknown_args=False))
