"""`--dataset_name` takes one file, and reads it as it is written or says why not."""

import csv
import io
import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from trl.cli import main as trl_command
from trl.scripts.dataset_files import load_named_dataset

from .tiny_models import save_tiny_model


ROWS = [
    {"prompt": "NA", "solution": "007", "day": "2024-01-31"},
    {"prompt": 'Say "hi", then;\nstop', "solution": "1.10", "day": "2024-02-01"},
    {"prompt": "Grüße", "solution": "", "day": "2024-02-02"},
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))  # for the commands


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def load(folder, name, content, streaming=False, needs_test_split=False):
    if content is not None:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    args = SimpleNamespace(dataset_name=str(folder / name), dataset_config=None, dataset_streaming=streaming)
    args.dataset_train_split, args.dataset_test_split = "train", "test"
    return list(load_named_dataset(args, needs_test_split)["train"])


FILES = {
    "plain.jsonl": as_jsonl(ROWS),
    "from Windows [v2].JSONL": "\ufeff" + as_jsonl(ROWS).replace("\n", "\r\n") + "\r\n",
    "list.json": json.dumps(ROWS, indent=2),
    "plain.csv": as_table(ROWS),
    "from a spreadsheet.csv": "\ufeff" + as_table(ROWS, delimiter=";") + ";;\r\n\r\n",
    "with an index.csv": pd.DataFrame(ROWS).to_csv(),
    "typed.csv": as_table(ROWS).replace("prompt,solution,day", "PROMPT, Solution , day").replace(",007", ", 007"),
    "tabs.tsv": as_table(ROWS, delimiter="\t"),
    "plain.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("streaming", [False, True], ids=["dataset", "stream"])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_rows_as_written(tmp_path, name, streaming):
    assert load(tmp_path, name, FILES[name], streaming) == ROWS


def test_a_margin_is_a_number(tmp_path):
    assert load(tmp_path, "a.csv", "chosen,rejected,margin\n1,2,0.5\n") == [
        {"chosen": "1", "rejected": "2", "margin": 0.5}
    ]


def test_an_edited_file_is_read_again(tmp_path):
    assert [load(tmp_path, "a.csv", f"prompt\n{text}\n") for text in "ab"] == [[{"prompt": "a"}], [{"prompt": "b"}]]


BAD_FILES = [
    ("a.csv", "prompt,solution\nOne, two,3\n", "Expected 2 fields in line 2, saw 3"),
    ("a.csv", "prompt,prompt\na,b\n", "several columns are named 'prompt'"),
    ("a.csv", "prompt\nGrüße\n".encode("cp1252"), "must be UTF-8"),
    ("a.csv", as_table([{"prompt": [{"role": "user", "content": "a"}]}]), "row 0 .* needs a JSONL or Parquet file"),
    ("a.csv", "chosen;rejected;margin\na;b;1,5\n", "row 0 .*'margin' is '1,5', not a number such as 1.5"),
    ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "one JSON object on each line"),
    ("a.csv", "prompt,solution\n", "no rows below its column names"),
    ("a.csv", "prompt,chosen,rejected\na,b,c\nTotal,,\n", "row 1 .*'chosen' is empty, and so is 'rejected'"),
    ("a.jsonl", "", "is empty"),
    ("a.parquet", "prompt\na\n", "a whole Parquet file"),
    ("a.xlsx", "PK", "must end in .jsonl"),
    ("a.jsonl", None, "there is no .*a.jsonl"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[message for *_, message in BAD_FILES])
def test_a_file_that_cannot_be_read_as_written_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises((ValueError, FileNotFoundError), match=f"(?s){message}"):
        load(tmp_path, name, content)


def test_evaluation_asks_for_a_folder(tmp_path):
    with pytest.raises(ValueError, match="Pass a folder with train.jsonl and test.jsonl"):
        load(tmp_path, "a.jsonl", as_jsonl(ROWS), needs_test_split=True)


def length_reward(completions, solution, **kwargs):
    return [float(len(completion) * len(answer)) for completion, answer in zip(completions, solution, strict=True)]


@pytest.mark.parametrize("command", ["grpo", "rloo", "reward"])
def test_each_command_trains_on_a_file_as_on_a_folder(tmp_path, command):
    rows = [
        {"prompt": f"{i} 9 ", "chosen": f"{i + 1} 4", "rejected": f"5 {i}", "solution": "a" * i} for i in (3, 4, 5, 6)
    ]
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/train.jsonl").write_text(as_jsonl(rows))
    (tmp_path / "rows.csv").write_text(as_table(rows))
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    arguments = ["--model_name_or_path", save_tiny_model(tmp_path / "model"), "--use_cpu", "--bf16", "false"]
    arguments += ["--max_steps", "2", "--learning_rate", "0.01", "--report_to", "none", "--save_strategy", "no"]
    if command != "reward":
        arguments += ["--reward_funcs", f"{__name__}.length_reward", "--num_generations", "4"]
        arguments += ["--max_completion_length", "4"]

    weights = []
    for name in ("folder", {"grpo": "folder/train.jsonl", "rloo": "rows.parquet", "reward": "rows.csv"}[command]):
        output = tmp_path / f"output{len(weights)}"
        argv = ["trl", command, "--dataset_name", str(tmp_path / name), "--output_dir", str(output), *arguments]
        with patch.object(sys, "argv", argv):
            trl_command()
        weights.append(load_file(output / "model.safetensors"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
