"""Tiny reward models, pairs for them, and trainers."""

import random

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

import trl

from .tiny_models import as_text, random_words, short_run, tiny_config, tiny_tokenizer


def tiny_reward_model(model_type="llama", attn_implementation=None, **settings):
    torch.manual_seed(0)
    config = tiny_config(model_type, **{"num_labels": 1} | settings)
    return AutoModelForSequenceClassification.from_config(config, attn_implementation=attn_implementation)


def pair_rows(count=6):
    rng = random.Random(0)

    def words(*lengths):
        return as_text(random_words(rng, rng.choice(lengths)))

    return [
        {"prompt": words(1, 9, 24) + " ", "chosen": words(1, 5, 14), "rejected": words(2, 11)} for _ in range(count)
    ]


def reward_trainer(model, rows=None, trainer_class=trl.RewardTrainer, trainer_kwargs=None, **config):
    rows = pair_rows() if rows is None else rows
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return trainer_class(
        model,
        short_run(trl.RewardConfig, **{"per_device_train_batch_size": 3} | config),
        **{"train_dataset": dataset, "processing_class": tiny_tokenizer()} | (trainer_kwargs or {}),
    )
