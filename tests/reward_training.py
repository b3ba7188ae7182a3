"""Tiny reward models, pairs for them, and trainers."""

import os
import random
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

import trl

from .tiny_models import DEVICE, as_text, random_words, tiny_config, tiny_tokenizer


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
    defaults = {
        "output_dir": os.path.join(tempfile.gettempdir(), "trl-tests"),
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
        "activation_checkpointing": False,
        "per_device_train_batch_size": 3,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.02,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    rows = pair_rows() if rows is None else rows
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return trainer_class(
        model,
        trl.RewardConfig(**defaults | config),
        **{"train_dataset": dataset, "processing_class": tiny_tokenizer()} | (trainer_kwargs or {}),
    )
