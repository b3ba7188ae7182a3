"""Reordering a generation batch moves no row to another optimizer step."""

from collections import defaultdict
from itertools import count
from unittest.mock import patch

import pytest
from datasets import Dataset

from .scripted_training import make_trainer, prompts, switched_off
from .tiny_models import EOS, save_tiny_model


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
@pytest.mark.parametrize("settings", [{}, switched_off("share_prompts")], ids=["default", "plain"])
@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
def test_after_an_epochs_short_last_step_rows_stay_where_the_shuffle_put_them(kind, settings, stream, tmp_path):
    rows, dataset = count(), Dataset.from_dict(prompts()[:5])

    def script(rng):
        """Each row is known by its first token, and later rows of a generation batch are longer."""
        row = next(rows)
        return [3 + row, *[3] * (row % 8), EOS]

    def reverse(batch):
        return {key: value.flip(0) if value.dim() else value for key, value in batch.items()}

    trainer = make_trainer(
        kind,
        save_tiny_model(tmp_path),
        script=script,
        trainer_kwargs={"train_dataset": dataset.to_iterable_dataset() if stream else dataset},
        **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "steps_per_generation": 2},
        **{"max_steps": 4} | settings,
    )
    trained, prepare = defaultdict(set), trainer._prepare_inputs

    def watch(batch):
        inputs = prepare(batch)
        trained[trainer.state.global_step].update((inputs["completion_ids"][:, 0] - 3).tolist())
        return inputs

    with patch(f"trl.trainer.{kind}_trainer.shuffle_sequence_dict", reverse):
        with patch.object(trainer, "_prepare_inputs", watch):
            trainer.train()
    # An epoch is two generation batches of 8 rows, each reversed, and makes steps of 12 rows and of 4.
    first_epoch = [{*range(8), *range(12, 16)}, {*range(8, 12)}]
    assert list(trained.values()) == first_epoch + [{row + 16 for row in step} for step in first_epoch]
    assert ["step_time" in entry for entry in trainer.state.log_history if "loss" in entry] == [True] * 4
