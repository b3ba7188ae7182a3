"""Every pair of an optimizer step has the same weight in it, and counts once."""

import random

import pytest
from datasets import Dataset, IterableDataset

from .by_hand import gradient_of, pair_loss
from .processes import run_elsewhere
from .reward_training import reward_trainer, tiny_reward_model
from .scripted_training import Record
from .tiny_models import random_words, relative_error


def token_pairs(count):
    rng = random.Random(0)
    return [[random_words(rng, rng.randrange(2, 9)) for _ in range(2)] for _ in range(count)]


def rows_of(shards):
    for shard in shards:
        yield from ({"chosen_ids": chosen, "rejected_ids": rejected} for chosen, rejected in shard)


def first_step(count, shards=None, **settings):
    """`shards` makes it a stream, with that many pairs in each."""
    pairs = iter(token_pairs(count))
    parts = [[next(pairs) for _ in range(size)] for size in shards or [count]]
    stream = IterableDataset.from_generator(rows_of, gen_kwargs={"shards": parts})
    dataset = stream if shards else Dataset.from_list(list(stream))
    trainer, record = reward_trainer(tiny_reward_model(), dataset, max_steps=1, max_grad_norm=0, **settings), Record()
    trainer.add_callback(record)
    trainer.train()
    return record.gradients[0], trainer.state.log_history[0]


def assert_is_one_batch_of(count, gradient, logs):
    model, pairs = tiny_reward_model().to(gradient.device), token_pairs(count)
    loss = pair_loss(model, pairs)
    assert relative_error(gradient, gradient_of(model, loss)) < 1e-4
    assert logs["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert logs["num_tokens"] == sum(len(ids) for pair in pairs for ids in pair)


@pytest.mark.parametrize("shards", [None, [6]], ids=["dataset", "stream"])
@pytest.mark.parametrize(("batch", "accumulation"), [(4, 2), (5, 4), (3, 2)])
def test_uneven_batches_give_the_update_of_one_batch(shards, batch, accumulation):
    step = first_step(6, shards, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation)
    assert_is_one_batch_of(6, *step)


def test_two_processes_train_on_no_repeat_and_wait_for_each_others_shards(tmp_path):
    settings = {"use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2}
    cases = [(5, None), (7, None), (5, [5]), (7, [7]), (7, [5, 2]), (5, [1, 4])]
    jobs = [
        settings | {"count": count, "shards": shards, "gradient_accumulation_steps": accumulation}
        for count, shards in cases
        for accumulation in (3, 4)
    ]
    for steps in run_elsewhere(first_step, jobs, tmp_path, processes=2):
        for job, step in zip(jobs, steps, strict=True):
            assert_is_one_batch_of(job["count"], *step)
