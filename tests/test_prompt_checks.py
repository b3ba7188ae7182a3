"""A prompt that cannot be trained on is named by its row, before the first step."""

import pytest
from datasets import Dataset

from trl import GRPOConfig
from trl.data.prompt_checks import PromptChecks
from trl.models.context import context_length

from .scripted_training import make_trainer
from .tiny_models import EOS, as_text, save_tiny_model, short_run, tiny_model, tiny_tokenizer


pytest_plugins = ["tests.fixtures"]
CONTEXT = 256


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=CONTEXT)


def chat(text):
    return [{"role": "user", "content": text}]


def trainer_on(kind, model, dataset, extras=None, **config):
    tokenizer = tiny_tokenizer()
    # Adds 200 tokens that the prompt does not show.
    tokenizer.chat_template = "{{ '7 ' * 200 }}{% for message in messages %}{{ message.content }} {% endfor %}"
    extras = {"train_dataset": dataset, "processing_class": tokenizer} | (extras or {})
    return make_trainer(kind, model, trainer_kwargs=extras, **{"max_steps": 1} | config)


BAD_PROMPTS = [
    ("3", "", "is empty"),
    ("3", " \n", "is empty"),
    ("3", None, "is null"),
    ("3", as_text([5] * 300), "has 300 tokens, which leaves no room for a completion in a context of 256"),
    ("3", as_text([5] * CONTEXT), "has 256 tokens"),
    (chat("3"), [], "is empty"),
    (chat("3"), chat(""), "is empty"),
    (chat("3"), chat(None), "has a message from 'user' whose 'content' is null"),
    (chat("3"), chat(as_text([5] * 56)), "has 256 tokens"),
]


@pytest.mark.parametrize(("good", "bad", "fault"), BAD_PROMPTS, ids=lambda value: repr(value)[:30])
def test_a_bad_prompt_late_in_a_dataset_is_named_before_the_first_step(kind, llama, good, bad, fault):
    trainer = trainer_on(
        kind, llama, Dataset.from_dict({"prompt": [good] * 1500 + [bad, good]}), shuffle_dataset=False
    )
    with pytest.raises(ValueError, match=f"In row 1500 of the train dataset .*'prompt' {fault}"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(("good", "bad", "fault"), BAD_PROMPTS[::3], ids=lambda value: repr(value)[:30])
def test_a_bad_prompt_in_a_stream_is_named_when_it_is_read(kind, llama, good, bad, fault):
    stream = Dataset.from_dict({"prompt": [good] * 5 + [bad]}).to_iterable_dataset()
    with pytest.raises(ValueError, match=f"In row 5 of the train dataset .*'prompt' {fault}"):
        trainer_on(kind, llama, stream).train()


def test_the_longest_prompt_that_fits_trains(kind, llama):
    trainer = trainer_on(kind, llama, Dataset.from_dict({"prompt": [chat(as_text([5] * 55))] * 2}))
    assert trainer.train().global_step == 1


def test_evaluation_sets_are_checked_before_training(kind, llama):
    good, bad = (Dataset.from_dict({"prompt": ["3", last]}) for last in ("4", None))
    trainer = trainer_on(kind, llama, good, {"eval_dataset": {"easy": good, "hard": bad}}, eval_strategy="steps")
    with pytest.raises(ValueError, match="In row 1 of the hard dataset"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(ValueError, match="In row 1 of the eval dataset"):
        trainer.evaluate(bad)


@pytest.mark.parametrize("column", ["Prompt", " prompt", "question"])
def test_a_missing_column_is_named_with_those_found(kind, llama, column):
    with pytest.raises(
        ValueError, match=rf"no 'prompt' column, only \['{column}', 'answer'\].*\('{column}', 'prompt'\)"
    ):
        trainer_on(kind, llama, Dataset.from_dict({column: ["3", "4"], "answer": [1, 2]})).train()


def test_a_prompt_from_a_transform_is_checked_before_it_is_completed(kind, llama):
    def spell_out(batch):
        return {"prompt": [as_text([5] * length) for length in batch["length"]]}

    assert trainer_on(kind, llama, Dataset.from_dict({"length": [2, 9]}).with_transform(spell_out)).train()
    with pytest.raises(ValueError, match="The prompt that starts '5 5 .* has 300 tokens"):
        trainer_on(kind, llama, Dataset.from_dict({"length": [2, 300]}).with_transform(spell_out)).train()


def test_a_custom_rollout_may_build_its_own_prompts(llama):
    def rollout_func(prompts, trainer):
        return {"prompt_ids": [[5]] * len(prompts), "completion_ids": [[6, EOS]] * len(prompts), "logprobs": None}

    trainer = trainer_on("grpo", llama, Dataset.from_dict({"prompt": ["", ""]}), {"rollout_func": rollout_func})
    assert trainer.train().global_step == 1


@pytest.mark.parametrize(
    ("model_type", "settings", "vllm_length", "expected"),
    [
        ("gpt2", {}, None, 512),
        ("llama", {}, 100, 100),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, None, 1024),
        (
            "qwen2",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
            None,
            2048,
        ),
    ],
)
def test_the_context_is_what_the_model_and_vllm_can_take(model_type, settings, vllm_length, expected):
    assert context_length(tiny_model(model_type, **settings), vllm_length) == expected


def tokenized_by_the_check(dataset, context, template_tokens=20):
    """How many prompts the check tokenizes, with a tokenizer that makes a token of every two characters."""
    seen = []

    def tokenize(prompts):
        seen.extend(prompts)
        return [[5] * (template_tokens + len(prompt[0]["content"]) // 2) for prompt in prompts], None

    PromptChecks(short_run(GRPOConfig), tiny_model(max_position_embeddings=context), tokenize).checked(
        dataset, "train"
    )
    return len(seen)


def chats(count):
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": f"{row:400}"}] for row in range(count)]})


def test_prompts_whose_bytes_would_fit_are_not_tokenized():
    assert tokenized_by_the_check(chats(3000), context=512) < 10


def test_a_stored_dataset_is_checked_once_for_a_tokenizer_and_a_context(tmp_path):
    chats(100).save_to_disk(tmp_path)
    assert tokenized_by_the_check(Dataset.load_from_disk(tmp_path), context=300) > 100
    assert tokenized_by_the_check(Dataset.load_from_disk(tmp_path), context=300) < 10
    assert tokenized_by_the_check(Dataset.load_from_disk(tmp_path), context=301) > 100
    assert tokenized_by_the_check(Dataset.load_from_disk(tmp_path), context=300, template_tokens=21) > 100


def test_a_tool_call_needs_no_content(kind, llama):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "9", "arguments": {}}}]}
    prompt = [*chat("3"), call, {"role": "tool", "content": "4"}]
    seen = []

    def reward(prompts, **kwargs):
        seen.extend(prompts)
        return [0.0] * len(prompts)

    dataset = Dataset.from_dict({"prompt": [prompt] * 2}, on_mixed_types="use_json")
    trainer_on(kind, llama, dataset, {"reward_funcs": reward}).train()
    assert seen == [prompt] * 8
