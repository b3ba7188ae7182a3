"""The local entries of a `datasets` mixture are read as written, and join whatever types their columns have."""

import json

import pandas as pd
import pytest

import trl

from .tiny_models import save_tiny_model, short_run, tiny_tokenizer


stream_or_not = pytest.mark.parametrize("streaming", [False, True], ids=["dataset", "stream"])
ASKED = [{"role": "user", "content": "3 4"}]
ANSWERED = [{"content": "5 6", "role": "assistant"}]
CALLED = [{"role": "assistant", "content": "7", "tool_calls": [{"function": {"name": "8", "arguments": {"x": 0.3}}}]}]


@pytest.fixture(autouse=True)
def own_cache_and_no_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def mixture(folder, parts, streaming=False):
    """Each part becomes a folder: text is a table, a list is JSON lines, and a data frame is Parquet."""
    entries = []
    for number, part in enumerate(parts):
        (own := folder / str(number)).mkdir()
        if isinstance(part, str):
            (own / "train.csv").write_text(part)
        elif isinstance(part, list):
            (own / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in part))
        else:
            part.to_parquet(own / "train.parquet")
        entries.append({"path": str(own)})
    return trl.get_dataset(trl.DatasetMixtureConfig(entries, streaming=streaming))["train"]


@stream_or_not
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["a\n007\n1.10\n", "a\nNA\n"], ["007", "1.10", "NA"]),
        (["a\n18\n", "a\n007\n"], [18, "007"]),
        ([[{"a": 0.3}], [{"a": 4}, {"a": 0.5}], [{"a": None}]], [0.3, 4, 0.5, None]),
        ([[{"a": "2024-01-31"}], pd.DataFrame({"a": ["true"]})], ["2024-01-31", "true"]),
        ([[{"a": ASKED}], [{"a": ASKED + CALLED}], [{"b": 1}]], [ASKED, ASKED + CALLED, None]),
    ],
    ids=["text", "numbers and text", "fractions", "JSON and Parquet", "conversations"],
)
def test_values_arrive_as_written(tmp_path, parts, expected, streaming):
    rows = mixture(tmp_path, parts, streaming).filter(lambda row: True)
    assert repr([row["a"] for row in rows]) == repr(expected)


def test_margins_are_floats(tmp_path):
    assert mixture(tmp_path, ["margin\n0.5\n", [{"margin": 2}]]).data["margin"].to_pylist() == [0.5, 2.0]


def test_text_beside_conversations_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the key prompt"):
        mixture(tmp_path, ["prompt\n3 4\n", [{"prompt": ASKED}]])


def test_an_entry_may_be_a_file_or_name_its_files(tmp_path):
    (file := tmp_path / "rows.csv").write_text("a,b\n007,1\n")
    entries = [{"path": str(file), "columns": ["a"]}, {"path": "csv", "data_files": str(file), "columns": ["a"]}]
    assert trl.get_dataset(trl.DatasetMixtureConfig(entries))["train"].to_list() == [{"a": "007"}] * 2


@stream_or_not
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_other_trainers_get_the_tokens_of_a_mixture(kind, tmp_path, streaming):
    def row(reply):
        return {"messages": ASKED + reply} if kind == "SFT" else {"prompt": ASKED, "chosen": reply, "rejected": CALLED}

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    trainer = getattr(trl, f"{kind}Trainer")(
        save_tiny_model(tmp_path / "model"),
        args=short_run(getattr(trl, f"{kind}Config"), output_dir=str(tmp_path), max_steps=1),
        train_dataset=mixture(tmp_path, [[row(ANSWERED)], [row(CALLED), row(ANSWERED)]], streaming),
        processing_class=tokenizer,
    )
    tokens = [row["input_ids"][2:] if kind == "SFT" else row["chosen_ids"] for row in trainer.train_dataset]
    assert tokens == [[5, 6], [7], [5, 6]]
    assert trainer.train().global_step == 1


@stream_or_not
def test_a_mixture_lists_its_parquet_files_so_that_a_run_leaves_them_in_place(tmp_path, streaming):
    rows = mixture(tmp_path, [pd.DataFrame({"a": [1]})] * 2, streaming)
    assert list(rows.info.download_checksums) == [str(tmp_path / f"{part}/train.parquet") for part in (0, 1)]
