"""Local files and folders reach a trainer as they are written, or are refused with the cause."""

import bz2
import csv
import gzip
import io
import json
import os
import sys
import tracemalloc
import zipfile
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from trl import GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer, RLOOConfig, RLOOTrainer
from trl.cli import main as trl_command
from trl.data.loading import load_as_written
from trl.data.named_dataset import load_named_dataset

from .tiny_models import save_tiny_model, short_run, tiny_tokenizer


ROWS = [
    {"prompt": "NA", "solution": "007", "day": "2024-01-31"},
    {"prompt": 'Say "hi", then;\nstop', "solution": "1.10", "day": "2024-02-01"},
    {"prompt": "Grüße", "solution": "", "day": "2024-02-02"},
]

stream_or_not = pytest.mark.parametrize("streaming", [False, True], ids=["dataset", "stream"])


@pytest.fixture(autouse=True)
def own_cache_and_no_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))  # for the commands
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my set"


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    return pd.DataFrame(rows).to_parquet()


def as_zip(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def card(**metadata):
    return f"---\n{json.dumps(metadata)}\n---\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def load(path, streaming=False, config=None, needs_test_split=False):
    args = SimpleNamespace(dataset_name=str(path), dataset_config=config, dataset_streaming=streaming)
    args.dataset_train_split, args.dataset_test_split = "train", "test"
    return load_named_dataset(args, needs_test_split)


def read(path, streaming=False, config=None):
    return {split: list(rows) for split, rows in load(path, streaming, config).items()}


def read_file(folder, name, content, streaming=False):
    return read(write(folder, {name: content}) / name, streaming)["train"]


def assert_same(actual, expected):
    """Unlike `==`, this tells 4 from 4.0, 1 from True, and one order of keys from another."""
    assert repr(actual) == repr(expected)


FILES = {
    "plain.jsonl": as_jsonl(ROWS),
    "from Windows [v2].jsonl": "\ufeff" + as_jsonl(ROWS).replace("\n", "\r\n") + "\r\n",
    "list.json": json.dumps(ROWS, indent=2),
    "from jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "packed [v2].jsonl.gz": gzip.compress(as_jsonl(ROWS).encode()),
    "plain.csv": as_table(ROWS),
    "from a spreadsheet.csv": "\ufeff" + as_table(ROWS, delimiter=";") + ";;\r\n\r\n",
    "with an index.csv": pd.DataFrame(ROWS).to_csv(),
    "typed.csv": as_table(ROWS).replace("prompt,solution,day", "PROMPT, Solution , day").replace(",007", ", 007"),
    "packed.csv.bz2": bz2.compress(as_table(ROWS).encode()),
    "parts.csv.zip": as_zip({"a.csv": as_table(ROWS[:1]), "b.csv": as_table(ROWS[1:]), "__MACOSX/._a.csv": b"\xff"}),
    "tabs.tsv": as_table(ROWS, delimiter="\t"),
    "plain [v2].parquet": as_parquet(ROWS),
}


@stream_or_not
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_rows_as_written_by_file_and_by_folder(folder, name, streaming):
    write(folder, {name: FILES[name]})
    assert read(folder / name, streaming) == read(folder, streaming) == {"train": ROWS}
    assert isinstance(load(folder, streaming)["train"], datasets.IterableDataset) == streaming


def test_an_ending_may_be_in_capitals(folder):
    assert read_file(folder, "A.JSONL", as_jsonl(ROWS)) == ROWS


JSON_COLUMNS = {
    "mixed": [4, "007", "true", True, None, "4", 0.3, [1], {"a": "1"}],
    "floats": [1e-12, 0.12345678901234566, 1e300],
    "whole numbers and fractions": [4, 0.3, 9007199254740993],
    "beyond 64 bits": [1, 2**70],
    "nested dates": [{"days": ["2024-01-31"]}, {"days": []}, None],
    "differing keys": [{"a": 1}, {"b": None}, {}],
    "order of keys": [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
    "nulls": [None, None],
}


@stream_or_not
@pytest.mark.parametrize("kind", JSON_COLUMNS)
def test_json_values_keep_their_type_and_digits(folder, kind, streaming):
    rows = [{"value": value} for value in JSON_COLUMNS[kind]]
    assert_same(read_file(folder, "a.jsonl", as_jsonl(rows), streaming), rows)
    assert_same(read_file(folder, "a.json", json.dumps(rows), streaming), rows)


@stream_or_not
def test_the_last_of_many_rows_may_change_a_type_or_add_a_column(folder, streaming):
    rows = [{"prompt": "a" * 40, "answer": number} for number in range(60_000)] + [{"answer": "007", "note": "x"}]
    found = read_file(folder, "a.jsonl", as_jsonl(rows), streaming)
    assert [row["answer"] for row in found] == [*range(60_000), "007"]
    assert found[0] == {"prompt": "a" * 40, "answer": 0, "note": None}
    assert found[-1] == {"prompt": None, "answer": "007", "note": "x"}


TABLE_COLUMNS = [
    (["18", "-3"], [18, -3]),
    (["18", "0.3", "1e-12"], [18, 0.3, 1e-12]),
    (["18", ""], [18, None]),
    (["True", "False"], [True, False]),
    (["123456789012345678901234"], [123456789012345678901234]),
    *((["18", cell], ["18", cell]) for cell in ["007", "1.10", "NA", "nan", "inf", "+1", "1e3", "1_0", " 1", "٣"]),
    (["18", "0.5", "true"], ["18", "0.5", "true"]),
    (["", ""], ["", ""]),
]


@pytest.mark.parametrize(("cells", "values"), TABLE_COLUMNS, ids=["|".join(cells) for cells, _ in TABLE_COLUMNS])
def test_a_column_is_a_number_only_if_every_cell_reads_back_as_written(folder, cells, values):
    found = read_file(folder, "a.csv", as_table([{"prompt": "a", "answer": cell} for cell in cells]))
    assert_same([row["answer"] for row in found], values)


@stream_or_not
def test_a_cell_of_one_split_makes_its_column_text_in_all(folder, streaming):
    write(folder, {"train.csv": "id,level\n18,1\n", "test.csv": "level;id\n2;007\n"})
    assert read(folder, streaming) == {"train": [{"id": "18", "level": 1}], "test": [{"id": "007", "level": 2}]}


def test_the_log_names_the_cell_that_makes_numbers_text(folder, caplog):
    read_file(folder, "a.csv", "solution,topic,level\n007,sums,1\n1,sets,n/a\n")
    assert caplog.messages == ["The column 'level' is read as text, to keep its cell 'n/a'."]


def test_the_trainers_columns_are_text_and_a_margin_is_a_number(folder):
    found = read_file(folder, "a.csv", "prompt,chosen,rejected,solution,margin\n1,2,3,4,0.50\n")
    assert found == [{"prompt": "1", "chosen": "2", "rejected": "3", "solution": "4", "margin": 0.5}]


@stream_or_not
@pytest.mark.parametrize(
    "prompts", [['"Hello"', '"Hi" he said', "a"], ['"never closed', "b", "c"], ['"open', "b", 'say "x" now']]
)
def test_quotes_are_text_in_a_tsv_file_that_does_not_quote_its_cells(folder, prompts, streaming):
    content = "prompt\tsolution\n" + "".join(f"{prompt}\tx\n" for prompt in prompts)
    assert read_file(folder, "a.tsv", content, streaming) == [{"prompt": each, "solution": "x"} for each in prompts]


def test_a_lone_tsv_column_may_hold_commas(folder):
    assert read_file(folder, "a.tsv", "prompt\nOne, two\n") == [{"prompt": "One, two"}]


BAD_FILES = [
    ("a.csv", 'prompt,solution\n"a\nb",1\nOne, two,3\n', "line 4 of .*a.csv: it has 3 cell"),
    ("a.csv", 'prompt,solution\na,1\n"open,2\nc,3\n', "line 3 .* a quote opens a cell"),
    ("a.csv", 'prompt,solution\n"Hi" he said,1\n', "line 2 .* a quote opens a cell"),
    ("a.tsv", 'prompt\tsolution\n"open\t1\nb\t2\n5"\t3\n', "line 2 .* closes on a later line"),
    ("a.tsv", 'prompt\tsolution\n"a\nb"\t1\n"Hi" he said\t2\n', "line 2 .* it has 1 cell"),
    ("a.csv", "Report,\n,\nPrompt,solution\na,1\n", "line 3 .* Remove the lines above it"),
    ("a.csv", "prompt,prompt\na,b\n", "several columns are named 'prompt'"),
    ("a.csv", "prompt\nGrüße\n".encode("cp1252"), "must be UTF-8"),
    ("a.csv", as_table([{"prompt": [{"role": "user", "content": "a"}]}]), "line 2 .* needs a JSONL or Parquet file"),
    ("a.csv", "chosen;rejected;margin\na;b;1,5\n", "line 2 .*'margin' is '1,5', not a number such as 1.5"),
    ("a.csv", "prompt,solution\n", "no rows in .*a.csv"),
    ("a.csv", "prompt,chosen,rejected\na,b,c\nTotal,,\n", "line 3 .*'chosen' is empty, and so is 'rejected'"),
    ("a.jsonl", '{"prompt": "a"}\n' * 90_000 + '{"prompt": \n{"prompt": "a"}\n', "line 90001 .* is not JSON"),
    ("a.jsonl", '{"prompt": "a"}\n"b"\n', 'line 2 .* "b" is not an object'),
    ("a.jsonl", '{"prompt": "\\ud83d\\ude00"}\n{"prompt": "\\ud83d"}\n', "line 2 .* half of a character"),
    ("a.json", '[{"prompt": "a"},\n', "ends without a ']'"),
    ("a.jsonl", "", "no rows in .*a.jsonl"),
    ("a.jsonl.gz", gzip.compress(as_jsonl(ROWS).encode())[:-12], "a.jsonl.gz: .* Check that it is whole"),
    ("a.parquet", "prompt\na\n", "a whole Parquet file"),
]


@stream_or_not
@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[message for *_, message in BAD_FILES])
def test_a_file_that_cannot_be_read_as_written_is_refused_at_the_start(folder, name, content, message, streaming):
    for path in (write(folder, {name: content}), folder / name):
        with pytest.raises(ValueError, match=f"(?s){message}"):
            load(path, streaming)


def test_a_missing_file_and_an_unknown_ending_are_named(folder):
    with pytest.raises(FileNotFoundError, match="there is no .*a.jsonl"):
        load(folder / "a.jsonl")
    with pytest.raises(ValueError, match="must end in .jsonl"):
        read_file(folder, "a.xlsx", "PK")


WRITERS = {"jsonl": as_jsonl, "json": json.dumps, "csv": as_table, "parquet": as_parquet}


@pytest.mark.parametrize("ending", WRITERS)
def test_rows_below_the_limit_are_read_whatever_they_add_up_to(folder, ending):
    rows = [{"prompt": "a" * size} for size in (1, 2_000_000, 15_900_000, 1)]
    found = read_file(folder, f"a.{ending}", WRITERS[ending](rows))
    assert [len(row["prompt"]) for row in found] == [1, 2_000_000, 15_900_000, 1]


@pytest.mark.parametrize("size", [16_000_001, 130_000_000])
@pytest.mark.parametrize(
    ("name", "start", "filler", "end"),
    [
        ("a.csv", "prompt\n", "a", "\n"),
        ("a.csv", 'prompt\n"', "a" * 999 + "\n", 'a"\n'),
        ("a.jsonl", '{}\n{"prompt": "', "a", '"}\n'),
        ("a.json", '[\n{"prompt": "', "a", '"}]'),
    ],
    ids=["csv", "csv of many lines", "jsonl", "json"],
)
def test_a_row_past_the_limit_is_refused_without_reading_it_all(folder, name, start, filler, end, size):
    write(folder, {name: start + filler * (size // len(filler)) + end})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 2 .* over the limit of 16,000,000 characters"):
            load(folder)
        assert tracemalloc.get_traced_memory()[1] < 120_000_000
    finally:
        tracemalloc.stop()


@stream_or_not
def test_the_limit_counts_all_of_a_parquet_rows_text_but_no_binary_data(folder, streaming):
    message = {"role": "user", "content": "a" * 9_000_000}
    rows = [{"prompt": [message], "image": b"a" * 17_000_000}, {"prompt": None}, {"prompt": [message, message]}]
    with pytest.raises(ValueError, match="Row 2 .* over the limit of 16,000,000 bytes"):
        read_file(folder, "a.parquet", as_parquet(rows), streaming)


def test_a_parquet_stream_keeps_its_images_through_filtering_and_shuffling(folder):
    images = [Image.new("RGB", (width, 2)) for width in (1, 2, 3)]
    folder.mkdir()
    datasets.Dataset.from_dict({"image": images}).to_parquet(folder / "train.parquet")
    stream = load(folder, streaming=True)["train"].filter(lambda row: row["image"].width > 1).shuffle(seed=0)
    assert sorted(row["image"].width for row in stream) == [2, 3]


@stream_or_not
def test_a_folder_keeps_its_splits_and_shards(folder, streaming):
    shards = {"train-00000-of-00002": ROWS[:1], "train-00001-of-00002": ROWS[1:2], "holdout-00000-of-00001": ROWS[2:]}
    write(folder, {f"data/{name}.jsonl": as_jsonl(rows) for name, rows in shards.items()})
    assert read(folder, streaming) == {"train": ROWS[:2], "holdout": ROWS[2:]}
    assert not streaming or load(folder, streaming)["train"].num_shards == 2


def test_a_folder_keeps_the_configs_of_its_card(folder):
    configs = [
        {"config_name": "easy", "data_files": "a.csv", "default": True},
        {"config_name": "hard", "data_files": [{"split": "train", "path": "b.csv"}], "sep": ";"},
    ]
    files = {"a.csv": as_table(ROWS[:1]), "b.csv": as_table(ROWS[1:], delimiter=";")}
    write(folder, files | {"README.md": card(configs=configs)})
    assert read(folder) == {"train": ROWS[:1]}
    assert read(folder, config="hard") == {"train": ROWS[1:]}
    with pytest.raises(ValueError, match="'harder' not found"):
        load(folder, config="harder")


@pytest.mark.parametrize(
    ("name", "content", "metadata"),
    [
        ("a.json", '{"rows": [{"level": 1.0}]}', {"configs": [{"config_name": "default", "field": "rows"}]}),
        ("a.csv", "level\n01\n", {"dataset_info": {"features": [{"name": "level", "dtype": "float32"}]}}),
    ],
    ids=["field", "features"],
)
def test_a_card_that_says_how_to_read_its_files_is_followed(folder, name, content, metadata, caplog):
    assert read(write(folder, {name: content, "README.md": card(**metadata)})) == {"train": [{"level": 1.0}]}
    assert "`datasets` reads it" in caplog.text


def test_an_image_folder_and_a_hub_name_go_to_datasets(folder):
    write(folder, {"train/metadata.csv": "file_name,prompt\na.png,Describe\n"})
    Image.new("RGB", (3, 2)).save(folder / "train/a.png")
    (row,) = read(folder)["train"]
    assert (row["image"].size, row["prompt"]) == ((3, 2), "Describe")

    with patch("datasets.load_dataset", return_value={"train": ROWS}) as load_dataset:
        assert read("someone/prompts", streaming=True, config="hard") == {"train": ROWS}
    assert load_dataset.call_args.kwargs.items() >= {
        ("path", "someone/prompts"),
        ("name", "hard"),
        ("streaming", True),
    }


def test_files_of_a_folder_must_have_the_same_columns(folder):
    write(folder, {"train.csv": "prompt,solution\na,b\n", "test.csv": "prompt,answer\na,b\n"})
    with pytest.raises(ValueError, match=r"test.csv has the columns \['prompt', 'answer'\]"):
        load(folder)


def test_a_missing_split_is_named(folder):
    write(folder, {"validation.jsonl": as_jsonl(ROWS)})
    with pytest.raises(ValueError, match=r"Set `dataset_train_split` to one of \['validation'\]"):
        load(folder)
    write(folder, {"train.jsonl": as_jsonl(ROWS)})
    with pytest.raises(ValueError, match="needs a 'test' split, .* has only"):
        load(folder, needs_test_split=True)
    with pytest.raises(ValueError, match="Pass a folder with a train and a test file"):
        load(folder / "train.jsonl", needs_test_split=True)


@pytest.mark.parametrize("by", ["file", "folder", "card"])
@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_an_edit_is_seen_even_if_it_keeps_the_size_and_the_time(folder, ending, by):
    file = folder / f"a.{ending}"
    if by == "card":
        write(folder, {"README.md": card(configs=[{"config_name": "default", "data_files": file.name}])})
    fingerprints = set()  # `map` keys its own cache on them
    for text in "ab":
        write(folder, {file.name: WRITERS[ending]([{"prompt": text}])})
        os.utime(file, (1e9, 1e9))
        dataset = load(file if by == "file" else folder)["train"]
        assert list(dataset) == [{"prompt": text}]
        fingerprints.add(dataset._fingerprint)
    assert len(fingerprints) == 2


def test_an_unchanged_file_is_not_parsed_again(folder):
    rows = [{"answer": 0.3}, {"answer": "007"}]
    read_file(folder, "a.jsonl", as_jsonl(rows))
    with patch("trl.data.text_dataset.read_json", side_effect=AssertionError):
        assert read(folder / "a.jsonl") == {"train": rows}


def test_what_datasets_has_cached_for_a_folder_is_not_used(folder):
    datasets.load_dataset(str(write(folder, {"train.csv": as_table(ROWS)})))
    assert read(folder) == {"train": ROWS}


@stream_or_not
def test_the_entries_of_a_mixture_are_read_as_written(folder, streaming):
    write(folder, {"a/train.csv": as_table(ROWS[:1]), "b.jsonl": as_jsonl(ROWS[1:2]), "c.csv": as_table(ROWS[2:])})
    entries = [
        {"path": str(folder), "data_dir": "a"},
        {"path": "json", "data_files": str(folder / "b.jsonl")},
        {"path": str(folder / "c.csv")},
        {"path": str(folder), "data_files": {"train": "c.csv"}},
    ]
    parts = [load_as_written(**entry, split="train", streaming=streaming) for entry in entries]
    assert list(datasets.concatenate_datasets(parts)) == [*ROWS, ROWS[2]]


def test_a_split_may_be_sliced(folder):
    assert list(load_as_written(str(write(folder, {"a.csv": as_table(ROWS)})), split="train[:2]")) == ROWS[:2]


CALL = {"type": "function", "function": {"name": "scale", "arguments": {"by": 0.3, "id": "007", "floor": 1e-12}}}
CHATS = [
    [{"role": "user", "content": "3"}],
    [{"role": "user", "content": "4", "name": "true"}],
    [
        {"role": "user", "content": "5"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "6"},
    ],
    [{"role": "system", "content": "7"}, {"role": "user", "content": "8"}],
]


def chat_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.content }} {% if 'tool_calls' in message %}"
        "{{ 20 if message.tool_calls[0].function.arguments.by == 0.3 else 21 }} {% endif %}{% endfor %}"
    )
    return tokenizer


@stream_or_not
@pytest.mark.parametrize(("trainer_class", "config_class"), [(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)])
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_values_and_conversations_reach_a_reward_function(folder, ending, trainer_class, config_class, streaming):
    answers = [4, "007", "true", 0.3]
    rows = [{"prompt": CHATS[i], "answer": answers[i], "day": "2024-01-31", "id": i} for i in range(4)]
    seen = {}

    def reward(prompts, answer, day, id, **kwargs):
        for place, row in enumerate(id):
            seen[row] = {"prompt": prompts[place], "answer": answer[place], "day": day[place], "id": row}
        return [0.0] * len(prompts)

    write(folder, {"train.jsonl": as_jsonl(rows)})
    if ending == "parquet":
        load(folder)["train"].to_parquet(folder / "train.parquet")
    dataset = load(folder / f"train.{ending}", streaming)["train"]
    args = short_run(config_class, num_generations=2, per_device_train_batch_size=4, max_completion_length=2)
    model = save_tiny_model(folder.parent / "model")
    trainer_class(model, reward, args, train_dataset=dataset, processing_class=chat_tokenizer()).train()
    assert_same([seen[i] for i in range(4)], rows)


@stream_or_not
def test_reward_training_takes_tool_calls_and_margins_with_and_without_a_fraction(folder, streaming):
    rows = [
        {"chosen": CHATS[2], "rejected": CHATS[0], "margin": 1},
        {"chosen": CHATS[1], "rejected": CHATS[2], "margin": 0.5},
    ]
    dataset = load(write(folder, {"train.jsonl": as_jsonl(rows)}), streaming)["train"]
    model = save_tiny_model(folder.parent / "model")
    trainer = RewardTrainer(model, short_run(RewardConfig), train_dataset=dataset, processing_class=chat_tokenizer())
    found = [(row["chosen_ids"], row["rejected_ids"], row["margin"]) for row in trainer.train_dataset]
    assert_same(found, [([5, 20, 6], [3], 1.0), ([4], [5, 20, 6], 0.5)])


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
