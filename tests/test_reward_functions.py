"""Each reward function has its own name, its own arguments and, if it is a model, its own precision."""

from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification

from .reward_training import tiny_reward_model
from .scripted_training import make_trainer, train, varied_reward
from .tiny_models import DEVICE, save_tiny_model, tiny_tokenizer


pytest_plugins = ["tests.fixtures"]


def constant(completions, value, **kwargs):
    return [value] * len(completions)


def constant_2(completions, **kwargs):
    return [7.0] * len(completions)


def test_functions_of_one_name_get_keys_of_their_own_and_others_keep_theirs(kind, tmp_path):
    functions = [partial(constant, value=1.5), partial(constant, value=150.0), constant_2]
    trainer, _ = train(kind, save_tiny_model(tmp_path), max_steps=1, trainer_kwargs={"reward_funcs": functions})
    (logs,) = [entry for entry in trainer.state.log_history if "loss" in entry]
    means = {key.split("/")[1]: value for key, value in logs.items() if key.startswith("rewards/") and "mean" in key}
    assert means == {"constant": 1.5, "constant_3": 150.0, "constant_2": 7.0}


def vandal(prompts, completions, completion_ids, answers, **kwargs):
    for prompt, completion, ids, each in zip(prompts, completions, completion_ids, answers, strict=True):
        prompt[0]["content"] = completion[0]["content"] = "edited"
        ids.clear()
        each.clear()
    completions.reverse()
    return [0.0] * len(prompts)


async def async_vandal(**kwargs):
    return vandal(**kwargs)


@pytest.mark.parametrize("editing", [vandal, async_vandal])
def test_what_a_function_does_to_its_arguments_reaches_no_other_and_no_log(kind, editing, tmp_path):
    def seen_after(first):
        seen = []

        def keep(prompts, completions, completion_ids, answers, **kwargs):
            seen.append(repr((prompts, completions, completion_ids, answers)))
            return varied_reward(completion_ids)

        async def async_keep(**kwargs):
            return keep(**kwargs)

        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
        rows = [{"prompt": [{"role": "user", "content": word}], "answers": ["a", "b"]} for word in "56"]
        extras = {"reward_funcs": [first, keep, async_keep], "processing_class": tokenizer}
        trainer, _ = train(kind, model, trainer_kwargs=extras | {"train_dataset": Dataset.from_list(rows)})
        return seen, list(trainer._logs["prompt"]), list(trainer._logs["completion"])

    model = save_tiny_model(tmp_path)
    assert seen_after(editing) == seen_after(partial(constant, value=0.0))


def save_adapter(folder, published_in, trained_in):
    for part in (tiny_reward_model().to(published_in), tiny_tokenizer()):
        part.save_pretrained(folder / "base")
    base = AutoModelForSequenceClassification.from_pretrained(folder / "base", dtype=trained_in)
    adapter = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    adapter.save_pretrained(folder / "helpfulness")
    return f"{folder}/helpfulness/"


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_an_adapter_has_its_own_name_and_the_precision_that_it_was_trained_in(kind, dtypes, tmp_path):
    adapter = save_adapter(tmp_path, *dtypes)
    trainer = make_trainer(kind, save_tiny_model(tmp_path / "policy"), trainer_kwargs={"reward_funcs": adapter})
    assert trainer.reward_func_names == ["helpfulness"]
    assert trainer.reward_funcs[0].get_input_embeddings().weight.dtype == dtypes[1]

    base = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", dtype=dtypes[1])
    expected = PeftModel.from_pretrained(base, adapter).to(DEVICE)(torch.tensor([[5, 6, 7]], device=DEVICE)).logits
    score = trainer._calculate_rewards([{}], ["5 6"], [" 7"], [[7]])
    assert score.item() == pytest.approx(expected.item(), abs=1e-5 if dtypes[1] == torch.float32 else 0.05)


def test_a_precision_that_the_user_names_holds(kind, tmp_path):
    extras = {"reward_funcs": save_adapter(tmp_path, torch.float32, torch.float32)}
    policy = save_tiny_model(tmp_path / "policy")
    trainer = make_trainer(kind, policy, trainer_kwargs=extras, model_init_kwargs={"dtype": "bfloat16"})
    assert trainer.reward_funcs[0].get_input_embeddings().weight.dtype == torch.bfloat16
