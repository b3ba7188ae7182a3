"""Pairs become the right tokens, none is lost silently, and a sequence has one score wherever it is scored."""

import json
import logging

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import processors

from trl.trainer.reward_trainer import DataCollatorForPreference

from .reward_training import pair_rows, reward_trainer, tiny_reward_model
from .scripted_training import make_trainer
from .tiny_models import EOS, IMAGE, as_text, save_tiny_model, tiny_tokenizer


streams = pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
BOS, USER, ASSISTANT = IMAGE, 60, 61
TEMPLATE = (
    "{% if tools %}{{ tools[0].name }} {% endif %}{{ opening }} {% for message in messages %}"
    "{{ {'user': 60, 'assistant': 61}[message.role] or raise_exception('unknown role') }} "
    "{{ message.content }} <eos> {% endfor %}"
)


def rich_tokenizer(pad_is_eos=False):
    """Has a chat template, and puts a start token before plain text."""
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token, tokenizer.chat_template = "<image>", TEMPLATE
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<image> $A", special_tokens=[("<image>", BOS)]
    )
    if pad_is_eos:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def as_dataset(rows, stream=False):
    return Dataset.from_list(rows).to_iterable_dataset() if stream else Dataset.from_list(rows)


def prepared(rows, stream=False, **config):
    extras = {"processing_class": rich_tokenizer()}
    trainer = reward_trainer(tiny_reward_model(), as_dataset(rows, stream), trainer_kwargs=extras, **config)
    return [(row["chosen_ids"], row["rejected_ids"]) for row in trainer.train_dataset]


@streams
def test_plain_text_gets_one_start_token_and_one_end_token(stream):
    rows = [
        {"prompt": "3 4 ", "chosen": "5", "rejected": "6 <eos>"},
        {"prompt": "<image> 7 ", "chosen": "", "rejected": "8"},
    ]
    expected = [([BOS, 3, 4, 5, EOS], [BOS, 3, 4, 6, EOS]), ([BOS, 7, EOS], [BOS, 7, 8, EOS])]
    assert prepared(rows, stream) == expected


@streams
def test_each_conversation_gets_its_own_tools_and_template_arguments(stream):
    pair = {"prompt": [user("3")], "chosen": [assistant("4")], "rejected": [assistant("5")]}
    rows = [
        pair | {"tools": json.dumps([{"name": "20"}]), "chat_template_kwargs": None},
        pair | {"tools": "[]", "chat_template_kwargs": {"opening": "21"}},
        pair | {"tools": None, "chat_template_kwargs": None},
    ]
    expected = [tuple([*start, USER, 3, EOS, ASSISTANT, last, EOS] for last in (4, 5)) for start in ([20], [21], [])]
    assert prepared(rows * 2, stream) == expected * 2


def test_ultrafeedbacks_copy_of_the_prompt_and_other_extra_columns_are_harmless():
    pair = {"chosen": [user("3"), assistant("4")], "rejected": [user("3"), assistant("5")]}
    extras = {"prompt": "3", "messages": pair["chosen"], "completion": "9", "score_chosen": 8.0, "labels": [1]}
    weights = []
    for row, remove in [(pair, True), (pair | extras, True), (pair | extras, False)]:
        kwargs = {"processing_class": rich_tokenizer()}
        trainer = reward_trainer(tiny_reward_model(), [row], trainer_kwargs=kwargs, remove_unused_columns=remove)
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(weights[1:], weights[:1] * 2)


def test_a_collator_that_reads_the_text_gets_whole_sequences():
    seen = []

    def collator(examples):
        seen.extend(example["chosen"] for example in examples)
        return DataCollatorForPreference(0)(examples)

    rows = [{"prompt": "3 ", "chosen": "4", "rejected": "5"}]
    reward_trainer(tiny_reward_model(), rows, trainer_kwargs={"data_collator": collator}, remove_unused_columns=False)
    assert seen == ["3 4<eos>"]


TEXT = {"prompt": "3 ", "chosen": "4", "rejected": "5", "margin": 0.5}
CHAT = {"prompt": [user("3")], "chosen": [assistant("4")], "rejected": [assistant("5")]}


@streams
@pytest.mark.parametrize(
    ("good", "change", "message"),
    [
        (TEXT, {"rejected": None}, "'rejected' is null"),
        (TEXT, {"prompt": None}, "'prompt' is null"),
        (TEXT, {"margin": None}, "'margin' is null"),
        (TEXT, {"margin": float("inf")}, "'margin' is inf"),
        (CHAT, {"chosen": None}, "'chosen' is null"),
        (CHAT, {"chosen": []}, "'chosen' has no messages"),
        (CHAT, {"rejected": [assistant(None)]}, "'rejected' has a message from 'assistant' whose 'content' is null"),
        (CHAT, {"rejected": [{"role": "bot", "content": "5"}]}, "'rejected' cannot be tokenized: unknown role"),
        ({"chosen_ids": [3], "rejected_ids": [4]}, {"rejected_ids": None}, "'rejected_ids' has no tokens"),
    ],
    ids=str,
)
def test_a_bad_value_is_named_by_row_and_column(good, change, message, stream):
    with pytest.raises(ValueError, match=f"In row 1005 of the train dataset .*, {message}"):
        prepared([good] * 1005 + [good | change, good], stream)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": "3", "worse": "4"}, r"no 'rejected' column, only \['chosen', 'worse'\]"),
        ({"Chosen": "3", "rejected": "4"}, r"rename_column\('Chosen', 'chosen'\)"),
        ({"Prompt ": "5", "chosen": "3", "rejected": "4"}, r"rename_column\('Prompt ', 'prompt'\)"),
        ({"chosen": 3, "rejected": 4}, "row 0 .* 'chosen' is 3, which is neither text nor a list of messages"),
        (CHAT | {"prompt": "3"}, "row 0 .* 'prompt' is text, but 'chosen' is a list of messages"),
        (CHAT | {"chosen": [{"from": "gpt", "value": "4"}]}, "row 0 .* 'chosen' .* not a message with a 'role'"),
        (TEXT | {"margin": "high"}, "row 0 .* 'margin' is 'high'"),
    ],
    ids=str,
)
def test_a_missing_or_wrong_column_is_named(row, message):
    with pytest.raises(ValueError, match=message):
        prepared([row])


def test_an_empty_dataset_is_refused():
    with pytest.raises(ValueError, match="train dataset is empty"):
        reward_trainer(tiny_reward_model(), Dataset.from_dict({"chosen": [], "rejected": []}))


def pairs_of_lengths(lengths):
    sides = [("chosen_ids", "rejected_ids"), ("rejected_ids", "chosen_ids")]
    return [{sides[length % 2][0]: [5] * length, sides[length % 2][1]: [6]} for length in lengths]


@streams
def test_long_pairs_are_counted_with_the_length_that_would_keep_them(stream, caplog):
    with caplog.at_level(logging.WARNING):
        kept = prepared(pairs_of_lengths(range(1, 201)) * 6, stream, max_length=150)
    assert sorted(max(map(len, pair)) for pair in kept) == sorted([*range(1, 151)] * 6)
    report = [message for message in caplog.messages if "max_length" in message][-1]
    assert f"loses 300 of its {'first ' * stream}1200 pairs" in report
    assert "`max_length=198` would keep 99% of them, and `max_length=200` all" in report


@streams
def test_a_limit_that_leaves_no_pair_is_refused(stream):
    with pytest.raises(ValueError, match="lose all 3 of its pairs, .*`max_length=8`. `max_length=30` would keep 99%"):
        prepared(pairs_of_lengths([9, 30, 12]), stream, max_length=8)


@streams
def test_evaluation_says_how_many_pairs_it_covers(stream):
    trainer = reward_trainer(tiny_reward_model(), max_length=40, per_device_eval_batch_size=2)
    assert trainer.evaluate(as_dataset(pairs_of_lengths([3, 41, 5, 40, 99]), stream))["eval_pairs"] == 3


def test_an_encoder_without_an_end_token_trains_on_plain_text():
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = None
    trainer = reward_trainer(tiny_reward_model("bert"), [TEXT], trainer_kwargs={"processing_class": tokenizer})
    assert trainer.train_dataset[0]["chosen_ids"] == [3, 4]
    assert trainer.train().training_loss > 0


def chat_rows():
    """Multi-turn, so the end token is inside the sequences too."""
    return [
        {
            "prompt": [user(row["prompt"]), assistant("7"), user(as_text([8] * (index + 1)))],
            "chosen": [assistant(row["chosen"])],
            "rejected": [assistant(row["rejected"])],
        }
        for index, row in enumerate(pair_rows())
    ]


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
@pytest.mark.parametrize("adapter", [False, True], ids=["full", "LoRA"])
@pytest.mark.parametrize("pad_is_eos", [False, True], ids=["own pad", "pad is eos"])
@pytest.mark.parametrize("rows", [pair_rows(), chat_rows()], ids=["text", "chat"])
def test_a_sequence_scores_the_same_alone_in_a_batch_and_as_a_reloaded_reward(
    tmp_path, rows, pad_is_eos, adapter, kind
):
    base = save_tiny_model(tmp_path / "base")
    extras = {"processing_class": rich_tokenizer(pad_is_eos), "peft_config": LoraConfig() if adapter else None}
    trainer = reward_trainer(base, rows, trainer_kwargs=extras)
    trainer.train()
    trainer.save_model(tmp_path / "reward")

    model, examples = trainer.model.eval(), list(trainer.train_dataset)
    with torch.no_grad():
        alone = [model(input_ids=torch.tensor([row["chosen_ids"]], device=model.device)).logits for row in examples]
        batch = trainer._prepare_inputs(trainer.data_collator(examples))
        in_batch = trainer.compute_loss(model, batch, return_outputs=True)[1].logits[: len(rows)]
    alone = torch.cat(alone)
    assert alone.std() > 0.1
    torch.testing.assert_close(in_batch, alone, atol=1e-4, rtol=0)

    policy_trainer = make_trainer(kind, base, trainer_kwargs={"reward_funcs": str(tmp_path / "reward")})
    prompts, completions = ([row[column] for row in rows] for column in ("prompt", "chosen"))
    rewards = policy_trainer._calculate_rewards([{}] * len(rows), prompts, completions, None)
    torch.testing.assert_close(rewards, alone, atol=1e-4, rtol=0)


def test_conversations_without_a_chat_template_name_the_option_that_gives_one():
    rows = [{side: [{"role": "user", "content": "5"}] for side in ("chosen", "rejected")}]
    with pytest.raises(ValueError, match="no chat template. Pass `--chat_template_path`"):
        reward_trainer(tiny_reward_model(), rows)
