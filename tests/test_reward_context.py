"""A reward model never gets more tokens than its context holds."""

import pytest
import torch
from datasets import Dataset

from .reward_training import reward_trainer, tiny_reward_model
from .scripted_training import make_trainer
from .tiny_models import DEVICE, EOS, as_text, save_tiny_model, tiny_tokenizer


pytest_plugins = ["tests.fixtures"]


# Each takes 16 tokens. RoBERTa's positions start after its padding's.
JUDGES = {"bert": 16, "roberta": 17, "gpt2": 16}


def judge(model_type):
    return tiny_reward_model(model_type, max_position_embeddings=JUDGES[model_type])


def pairs(*lengths):
    """With the end token, 'chosen' has that many tokens."""
    return [{"chosen": as_text([5] * (length - 1)), "rejected": "6 7"} for length in lengths]


@pytest.mark.parametrize("model_type", JUDGES)
@pytest.mark.parametrize("max_length", [1024, None])
def test_reward_training_drops_and_counts_the_pairs_beyond_it(model_type, max_length, caplog):
    trainer = reward_trainer(judge(model_type), pairs(16, 17, 3, 40), max_length=max_length)
    assert [len(ids) for ids in trainer.train_dataset["chosen_ids"]] == [16, 3]
    assert "loses 2 of its 4 pairs, which are longer than the model's context of 16 tokens" in caplog.text
    assert "max_length" not in caplog.text
    trainer.train()


def test_the_advice_on_max_length_stays_within_it(caplog):
    reward_trainer(judge("bert"), pairs(16, 17, 3, 40), max_length=8)
    assert "`max_length=16`, the model's context, would keep 2 of them" in caplog.text


def with_judge(kind, folder, model, prompts, **settings):
    extras = {"reward_funcs": model, "reward_processing_classes": tiny_tokenizer()}
    extras["train_dataset"] = Dataset.from_dict({"prompt": [as_text([5] * length) + " " for length in prompts]})
    return make_trainer(kind, save_tiny_model(folder), trainer_kwargs=extras, max_steps=1, **settings)


def test_a_prompt_that_a_reward_model_could_never_score_is_refused_at_the_start(kind, tmp_path):
    trainer = with_judge(kind, tmp_path, judge("bert"), [3, 4, 15, 16])
    with pytest.raises(ValueError, match="row 3 of the train .* 16 tokens.* context of 16, that of the reward model"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("model_type", JUDGES)
def test_a_text_that_overflows_later_is_unscored_and_counted(kind, model_type, tmp_path):
    lengths, model = iter([2, 6, 7, 12] * 2), judge(model_type)
    model.config.name_or_path = "judge"
    trainer = with_judge(kind, tmp_path, model, [10, 10], script=lambda rng: [*[8] * next(lengths), EOS])
    trainer.train()
    (logs,) = [entry for entry in trainer.state.log_history if "loss" in entry]
    alone = [model(torch.tensor([[5] * 10 + [8] * length], device=DEVICE)).logits.item() for length in (2, 6)]
    assert logs["rewards/judge/overlong_ratio"] == 0.5
    assert logs["rewards/judge/mean"] == pytest.approx(sum(alone) / 2, abs=1e-5)
