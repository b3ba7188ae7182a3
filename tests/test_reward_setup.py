"""A wrong reward model or collator is named before any step, and a right one is left alone."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    DataCollatorWithPadding,
    LlamaForCausalLM,
    default_data_collator,
)
from transformers.modeling_outputs import SequenceClassifierOutput

import trl
from trl.trainer.reward_trainer import DataCollatorForPreference

from .reward_training import pair_rows, reward_trainer, tiny_reward_model
from .tiny_models import EOS, PAD, save_tiny_model, tiny_config, tiny_tokenizer


REMEDY = r"AutoModelForSequenceClassification.from_pretrained\(name, num_labels=1\)"
collate = DataCollatorForPreference(PAD)


def trains(trainer):
    before = [parameter.detach().clone() for parameter in trainer.model.parameters()]
    trainer.train()
    return any(not torch.equal(old, new) for old, new in zip(before, trainer.model.parameters(), strict=True))


@pytest.mark.parametrize("adapter", [False, True], ids=["plain", "PEFT"])
@pytest.mark.parametrize(
    ("auto_class", "num_labels", "cause"),
    [
        (AutoModelForCausalLM, 2, "LlamaForCausalLM.* is a language model"),
        (AutoModelForCausalLM, 1, "LlamaForCausalLM.* is a language model"),
        (AutoModel, 1, "LlamaModel.* is a bare backbone"),
        (AutoModelForTokenClassification, 1, "LlamaForTokenClassification.* is a token classifier"),
        (AutoModelForQuestionAnswering, 1, "LlamaForQuestionAnswering.* a head for another task"),
        (
            AutoModelForSequenceClassification,
            3,
            "LlamaForSequenceClassification.* has `num_labels=3`, and reward models require `num_labels=1`",
        ),
    ],
)
def test_a_model_with_another_head_is_refused_by_name(auto_class, num_labels, cause, adapter):
    model = auto_class.from_config(tiny_config(num_labels=num_labels))
    with pytest.raises(ValueError, match=f"{cause}.*{REMEDY}" + (".*SEQ_CLS" if adapter else "")):
        reward_trainer(get_peft_model(model, LoraConfig()) if adapter else model)


class HomeMade(LlamaForCausalLM):
    """Scores a sequence by the mean logit of one token."""

    def forward(self, input_ids, attention_mask, **kwargs):
        logits = super().forward(input_ids, attention_mask).logits[:, :, 7]
        return SequenceClassifierOutput(logits=self.pool(logits * attention_mask))


@pytest.mark.parametrize("keepdim", [False, True])
def test_a_custom_model_with_the_right_output_trains(keepdim):
    model = HomeMade(tiny_config(num_labels=1))
    model.pool = lambda scores: scores.mean(1, keepdim=keepdim)
    assert trains(reward_trainer(model))


def test_a_custom_model_with_a_score_for_each_token_is_stopped_before_its_first_update():
    model = HomeMade(tiny_config(num_labels=1))
    model.pool = lambda scores: scores[:, :, None]
    with pytest.raises(ValueError, match=r"for 6 sequences HomeMade gave `logits` of shape \(6, \d+, 1\)"):
        reward_trainer(model).train()
    assert all(parameter.grad is None for parameter in model.parameters())


def reordered(order):
    def collator(examples):
        return {key: rows[order] for key, rows in collate(examples).items()}

    return collator


def cut_and_interleaved(examples):
    return {key: rows[[0, 3, 1, 4, 2, 5], :8] for key, rows in collate(examples).items()}


@pytest.mark.parametrize(
    ("collator", "cause"),
    [
        (DataCollatorWithPadding(tiny_tokenizer()), "DataCollatorWithPadding cannot batch pairs"),
        (default_data_collator, "default_data_collator cannot batch pairs"),
        (list, "returned a list, not a dict"),
        (lambda examples: {"chosen": collate(examples)["input_ids"]}, r"no `input_ids` tensor, only \['chosen'\]"),
        (reordered([0, 1, 2]), "returned 3 rows of `input_ids` for 3 pairs"),
        (reordered([0, 3, 1, 4, 2, 5]), "splits pairs: rows 0 and 3"),
        (reordered([0, 1, 2, 3, 5, 4]), "splits pairs: rows 1 and 4"),
        (reordered([3, 4, 5, 0, 1, 2]), "splits pairs"),
        (cut_and_interleaved, "splits pairs"),
        (DataCollatorForPreference(pad_token_id=9), "pads with token 9, but .* its pad token, 0"),
    ],
)
def test_a_collator_that_does_not_keep_pairs_is_refused_by_name(collator, cause):
    with pytest.raises(ValueError, match=f"{cause}.*needs no `data_collator`.*the B chosen sequences, then"):
        reward_trainer(tiny_reward_model(), trainer_kwargs={"data_collator": collator})


def changing(change):
    return lambda examples: collate([{key: change(ids) for key, ids in example.items()} for example in examples])


def left_padded(examples):
    sequences = [example[side] for side in ("chosen_ids", "rejected_ids") for example in examples]
    return tiny_tokenizer().pad({"input_ids": sequences}, return_tensors="pt")


@pytest.mark.parametrize(
    "collator",
    [
        reordered([2, 0, 1, 5, 3, 4]),
        changing(lambda ids: ids[:6]),
        changing(lambda ids: [5, *ids, EOS]),
        changing(lambda ids: ids[::-1]),
        left_padded,
        DataCollatorForPreference(PAD, pad_to_multiple_of=16),
    ],
    ids=["pairs reordered", "cut", "extended", "rewritten", "left-padded", "padded further"],
)
def test_a_custom_collator_that_keeps_pairs_trains(collator):
    assert trains(reward_trainer(tiny_reward_model(), trainer_kwargs={"data_collator": collator}))


def test_a_subclass_with_its_own_loss_chooses_its_own_head_and_batches():
    class PerToken(trl.RewardTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs).logits.square().mean()

    model = AutoModelForTokenClassification.from_config(tiny_config(num_labels=1))
    assert trains(reward_trainer(model, trainer_class=PerToken, trainer_kwargs={"data_collator": reordered([0])}))


def test_a_subclass_may_give_its_collator_further_columns():
    class WithStart(trl.RewardTrainer):
        def _set_signature_columns_if_needed(self):
            self._signature_columns = ["chosen_ids", "rejected_ids", "start"]

    def collator(examples):
        return collate([{side: [row["start"], *row[side]] for side in row.keys() - {"start"}} for row in examples])

    rows = [row | {"start": 9} for row in pair_rows()]
    assert trains(reward_trainer(tiny_reward_model(), rows, WithStart, {"data_collator": collator}))


def test_each_wrong_turn_of_the_public_thread_gets_a_message_that_leads_to_training(tmp_path):
    name = save_tiny_model(tmp_path)
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    dataset = Dataset.from_list([row | {"score_chosen": 8.5, "score_rejected": 4.0} for row in pair_rows()])

    def attempt(model, **kwargs):
        return reward_trainer(model, dataset, trainer_kwargs={"processing_class": tokenizer, **kwargs})

    with pytest.raises(ValueError, match=f"is a language model.*{REMEDY}"):
        attempt(AutoModelForCausalLM.from_pretrained(name))
    with pytest.raises(ValueError, match="is a language model"):  # blaming the padding does not hide the cause
        attempt(AutoModelForCausalLM.from_pretrained(name), data_collator=DataCollatorWithPadding(tokenizer))
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    with pytest.raises(ValueError, match="leave the argument out"):
        attempt(model, data_collator=DataCollatorWithPadding(tokenizer))
    assert trains(attempt(model))
    assert trains(attempt(name))


@pytest.mark.parametrize(
    "settings",
    [{}, {"task_type": "CAUSAL_LM"}, {"task_type": "SEQ_CLS"}, {"modules_to_save": ["score"]}]
    + [{"target_modules": "all-linear"}],
    ids=str,
)
def test_a_saved_adapter_gives_the_scores_that_it_was_trained_to(tmp_path, settings):
    extras = {"peft_config": LoraConfig(**settings)}
    trainer = reward_trainer(save_tiny_model(tmp_path / "base"), trainer_kwargs=extras, learning_rate=0.5)
    assert trains(trainer)
    trainer.save_model(tmp_path / "adapter")
    torch.manual_seed(123)  # a head that is not saved is drawn again
    reloaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "adapter", num_labels=1)
    ids = torch.tensor([[3, 4, 5], [9, 8, 7]])
    torch.testing.assert_close(reloaded(ids).logits, trainer.model.cpu().eval()(ids).logits)
