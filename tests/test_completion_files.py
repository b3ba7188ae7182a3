"""`log_completions` keeps training's rows and every row of an evaluation, in files of their own."""

import datetime
import tracemalloc
from unittest.mock import MagicMock, patch

import pyarrow.parquet as pq
from datasets import Dataset
from huggingface_hub.utils import filter_repo_objects

from .processes import run_elsewhere
from .scripted_training import make_trainer
from .tiny_models import EOS


pytest_plugins = ["tests.fixtures"]
SECRET = "hf_" + "a" * 34


def numbered(numbers, **columns):
    return Dataset.from_dict({"prompt": [str(3 + number % 61) for number in numbers], "number": numbers} | columns)


def twice(number, log_extra, **kwargs):
    log_extra("odd", [each % 2 == 1 for each in number])
    return [2.0 * each for each in number]


def place(number, **kwargs):
    return [float(row % 4) for row in range(len(number))]


def logging_trainer(kind, model, folder, held_out, rewards=(twice, place), **config):
    extras = {"reward_funcs": list(rewards), "train_dataset": numbered(range(16)), "eval_dataset": held_out}
    defaults = {"log_completions": True, "output_dir": str(folder), "per_device_train_batch_size": 16}
    defaults |= {"eval_strategy": "steps", "shuffle_dataset": False, "num_completions_to_print": 1}
    return make_trainer(kind, model, script=lambda rng: [9, EOS], trainer_kwargs=extras, **defaults | config)


def read(file):
    return pq.read_table(file).to_pydict()


def four_of_each(values):
    return [value for value in values for _ in range(4)]


def test_both_files_of_a_step_have_all_their_rows(kind, llama, tmp_path):
    held_out = numbered(range(30, 54), completion=["gold"] * 24)
    logging_trainer(kind, llama, tmp_path, held_out, num_iterations=2, per_device_eval_batch_size=32).train()
    for step in (1, 2):  # the second step trains on the first one's completions, after an evaluation
        training = read(tmp_path / f"completions/completions_0000{step}.parquet")
        assert training["prompt"] == four_of_each("3456") and training["twice"] == four_of_each([0, 2, 4, 6])
        evaluation = read(tmp_path / f"_eval_completions/eval_0000{step}.parquet")
        assert [value > 0 for value in evaluation.pop("advantage")] == [False, False, True, True] * 24
        assert evaluation == {
            "step": [step] * 96,
            "prompt": four_of_each(map(str, range(33, 57))),
            "completion": ["9"] * 96,
            "twice": four_of_each(range(60, 108, 2)),
            "place": [0, 1, 2, 3] * 24,
            "odd": four_of_each([False, True] * 12),
            "number": four_of_each(range(30, 54)),
            "dataset/completion": ["gold"] * 96,
        }
    assert len(list(tmp_path.glob("*completions/*"))) == 4


def test_no_evaluation_replaces_another(kind, llama, tmp_path):
    trainer = logging_trainer(kind, llama, tmp_path, {"easy": numbered([1]), "org/hard": numbered([2])})
    trainer.evaluate()
    trainer.evaluate(numbered([3]))
    trainer.evaluate(numbered([4]).to_iterable_dataset())
    numbers = {file.stem: read(file)["number"][0] for file in tmp_path.glob("*completions/*")}
    assert numbers == {"eval_easy_00000": 1, "eval_org_hard_00000": 2, "eval_00000": 3, "eval_00000-2": 4}


def test_secrets_are_redacted_and_held_out_rows_not_pushed(kind, llama, tmp_path):
    def leak(number, log_extra, **kwargs):
        log_extra("error", [ValueError(SECRET)] * len(number))
        return [0.0] * len(number)

    held_out = numbered([1], prompt=[f"5 {SECRET}"], note=[{"key": SECRET}])
    hub = MagicMock()
    with patch("transformers.trainer.hf_api", lambda: hub):
        trainer = logging_trainer(kind, llama, tmp_path, held_out, [leak], max_steps=1)
        trainer.train()
        trainer.push_to_hub()
    row = pq.read_table(tmp_path / "_eval_completions/eval_00001.parquet").to_pylist()[0]
    assert (row["prompt"], row["note"], row["error"]) == ("5 <REDACTED>", {"key": "<REDACTED>"}, "<REDACTED>")
    assert read(tmp_path / "completions/completions_00001.parquet")["error"] == ["<REDACTED>"] * 16
    files = [str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.parquet")]
    pushed = filter_repo_objects(files, ignore_patterns=hub.upload_folder.call_args.kwargs["ignore_patterns"])
    assert list(pushed) == ["completions/completions_00001.parquet"]


def test_a_column_may_change_its_type_late(llama, tmp_path):
    def parse(number, log_extra, **kwargs):
        log_extra("parsed", [{0: 0.5, 69: ["x"]}.get(each) for each in number])
        return [0.0] * len(number)

    held_out = numbered(range(70), day=[datetime.date(2024, 1, 31)] * 70)
    logging_trainer("grpo", llama, tmp_path, held_out, [parse], per_device_eval_batch_size=128).evaluate()
    rows = Dataset.from_parquet(str(tmp_path / "_eval_completions/eval_00000.parquet"), cache_dir=str(tmp_path))
    assert list(rows["parsed"]) == four_of_each([0.5, *[None] * 68, ["x"]]) and rows[0]["day"] == "2024-01-31"


def test_a_larger_evaluation_takes_no_more_memory(llama, tmp_path):
    def peak(prompts):
        held_out = numbered(range(prompts), document=["word " * 2000] * prompts)
        trainer = logging_trainer("grpo", llama, tmp_path, held_out, per_device_eval_batch_size=256)
        tracemalloc.start()
        trainer.evaluate()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(640) < 1.5 * peak(128)
    assert pq.read_metadata(tmp_path / "_eval_completions/eval_00000.parquet").num_rows == 2560


def evaluate_on_two_processes(model, folder):
    for kind in ("grpo", "rloo"):
        config = {"use_cpu": True, "ddp_backend": "gloo", "per_device_eval_batch_size": 36}
        logging_trainer(kind, model, folder / kind, numbered(range(77)), **config).evaluate()


def test_two_processes_log_each_row_once_and_in_order(llama, tmp_path):
    run_elsewhere(evaluate_on_two_processes, [{"model": llama, "folder": tmp_path}], tmp_path, processes=2)
    for kind in ("grpo", "rloo"):
        rows = read(tmp_path / kind / "_eval_completions/eval_00000.parquet")
        assert rows["number"] == four_of_each(range(77)) and rows["twice"] == four_of_each(range(0, 154, 2))
