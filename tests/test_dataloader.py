"""GRPO's and RLOO's loaders are `Trainer`'s with a larger batch, and lose no prompt silently."""

import logging
import random
from unittest.mock import patch

import pytest
from accelerate.logging import MultiProcessAdapter
from datasets import Dataset
from transformers import Trainer

from .processes import run_elsewhere
from .reward_training import pair_rows, reward_trainer, tiny_reward_model
from .scripted_training import make_trainer


pytest_plugins = ["tests.fixtures"]
streams = pytest.mark.parametrize("shards", [0, 1], ids=["dataset", "stream"])
WORKERS = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True, "dataloader_prefetch_factor": 3}


def numbered(count, shards=0):
    dataset = Dataset.from_dict({"prompt": [str(10 + index) for index in range(count)], "index": range(count)})
    return dataset.to_iterable_dataset(shards) if shards else dataset


def loader_of(kind, model, dataset, **config):
    return make_trainer(kind, model, trainer_kwargs={"train_dataset": dataset}, **config).get_train_dataloader()


def indices(loader):
    return [[row["index"] for row in batch] for batch in loader]


@streams
def test_a_batch_is_a_whole_generation_and_comes_once_for_each_step_that_uses_it(kind, llama, shards):
    config = {"per_device_train_batch_size": 2, "steps_per_generation": 3, "num_iterations": 2, "num_generations": 3}
    loader = loader_of(kind, llama, numbered(4, shards), shuffle_dataset=False, **config)
    assert indices(loader) == [[0, 0, 0, 1, 1, 1]] * 6 + [[2, 2, 2, 3, 3, 3]] * 6


def test_worker_settings_reach_the_loader_and_change_no_batch(kind, llama):
    loader = loader_of(kind, llama, numbered(8), **WORKERS)
    assert (loader.num_workers, loader.persistent_workers, loader.prefetch_factor) == (2, True, 3)
    assert indices(loader) == indices(loader_of(kind, llama, numbered(8)))


@pytest.mark.parametrize("pinned", [False, True])
def test_pinning_reaches_the_loader(kind, llama, pinned):
    trainer = make_trainer(kind, llama)
    trainer.args.dataloader_pin_memory = pinned  # the config turns it off without a GPU
    assert trainer.get_train_dataloader().pin_memory == pinned


def with_a_random_number(batch):
    return batch | {"index": [random.random() for _ in batch["index"]]}


def test_workers_are_seeded_apart_and_repeatably(kind, llama):
    dataset = numbered(4).with_transform(with_a_random_number)
    loaders = []
    for seed in (1, 1, 2):
        loader = loader_of(kind, llama, dataset, dataloader_num_workers=2, seed=seed)
        assert loader.worker_init_fn.func.__name__ == "seed_worker"
        loaders.append(indices(loader))
    assert loaders[0] == loaders[1] != loaders[2]
    assert not set(loaders[0][0]) & set(loaders[0][1])


@streams
def test_data_seed_decides_the_order_in_place_of_seed(kind, llama, shards):
    def order(**seeds):
        return indices(loader_of(kind, llama, numbered(20, shards), **seeds))

    assert order(data_seed=1, seed=7) == order(data_seed=1, seed=8) == order(seed=1) != order(data_seed=2, seed=7)


@streams
def test_each_epoch_has_every_prompt_once_in_a_new_order(kind, llama, shards):
    loader, epochs = loader_of(kind, llama, numbered(20, shards)), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([index for batch in indices(loader) for index in batch[::4]])
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(20))
    assert epochs[0] != epochs[1]


@streams
@pytest.mark.parametrize(("remove", "columns"), [(False, {"prompt", "index"}), (True, {"prompt"})])
def test_other_columns_are_removed_only_on_request(kind, llama, shards, remove, columns):
    assert next(iter(loader_of(kind, llama, numbered(4, shards), remove_unused_columns=remove)))[0].keys() == columns


@streams
def test_a_setting_that_trainer_adds_to_its_loader_arrives(kind, llama, shards):
    build = Trainer._get_dataloader

    def later_release(*args, **kwargs):
        loader = build(*args, **kwargs)
        loader.new_setting = True
        return loader

    trainer = make_trainer(kind, llama, trainer_kwargs={"train_dataset": numbered(4, shards)})
    with patch.object(Trainer, "_get_dataloader", later_release):
        assert trainer.get_train_dataloader().new_setting
        assert trainer.get_eval_dataloader(numbered(4, shards)).new_setting


def test_a_stream_keeps_its_groups_whatever_the_worker_settings(kind, llama):
    trainer = make_trainer(
        kind, llama, trainer_kwargs={"train_dataset": numbered(4, 4)}, shuffle_dataset=False, **WORKERS
    )
    expected = [[0] * 4 + [1] * 4, [2] * 4 + [3] * 4]
    assert indices(trainer.get_train_dataloader()) == expected
    assert sorted(sum(indices(trainer.get_eval_dataloader(numbered(4, 4))), [])) == sum(expected, [])


def test_batches_come_in_order_even_if_that_is_waived(kind, llama):
    assert loader_of(kind, llama, numbered(4), dataloader_num_workers=2, dataloader_in_order=False).in_order


def batches_on_this_process(kind, model, shards):
    config = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "steps_per_generation": 3}
    config |= {"use_cpu": True, "ddp_backend": "gloo", "shuffle_dataset": False}
    trainer = make_trainer(kind, model, trainer_kwargs={"train_dataset": numbered(6, shards)}, **config)
    return indices(trainer.get_train_dataloader()), sorted(
        indices(trainer.get_eval_dataloader(numbered(3, shards // 2)))
    )


def test_on_two_processes_a_stream_of_any_shards_gives_a_datasets_groups(llama, tmp_path):
    jobs = [{"kind": kind, "model": llama, "shards": shards} for kind in ("grpo", "rloo") for shards in (0, 2, 6)]
    first, second = run_elsewhere(batches_on_this_process, jobs, tmp_path, processes=2)
    evaluation = [[0, 0], [1, 1], [2, 2]]
    assert first == [([[0, 0, 0, 0, 1, 1]] * 3 + [[3, 3, 3, 3, 4, 4]] * 3, evaluation)] * 6
    assert second == [([[1, 1, 2, 2, 2, 2]] * 3 + [[4, 4, 5, 5, 5, 5]] * 3, evaluation)] * 6


@streams
def test_a_dataset_too_small_for_a_batch_is_refused_with_both_numbers(kind, llama, shards):
    trainer = make_trainer(kind, llama, trainer_kwargs={"train_dataset": numbered(1, shards)})
    with pytest.raises(ValueError, match=r"has 1 prompt\(s\), but a generation batch needs 2"):
        trainer.train()


@streams
@pytest.mark.parametrize(("count", "is_reported"), [(11, True), (12, False)])
def test_prompts_that_fill_no_batch_are_reported(kind, llama, shards, count, is_reported, caplog):
    MultiProcessAdapter.warning_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        batches = indices(loader_of(kind, llama, numbered(count, shards), per_device_train_batch_size=16))
    assert len(set(sum(batches, []))) == (8 if is_reported else 12)
    assert ("leaves out" in caplog.text) == is_reported
    assert ("leaves out 3 of the train dataset's 11 prompts" in caplog.text) == is_reported


def test_persistent_workers_never_serve_another_dataset(kind, llama):
    trainer = make_trainer(kind, llama, trainer_kwargs={"eval_dataset": numbered(1)}, **WORKERS)
    own = trainer.get_eval_dataloader()
    assert len(trainer.get_eval_dataloader(numbered(3)).dataset) == 3
    assert trainer.get_eval_dataloader(trainer.eval_dataset) is own


def test_persistent_workers_never_serve_another_dataset_in_reward_training():
    pairs = Dataset.from_list(pair_rows())
    trainers = [
        reward_trainer(tiny_reward_model(), trainer_kwargs={"eval_dataset": pairs.take(2)}, **config)
        for config in (WORKERS, {})
    ]
    losses = [[trainer.evaluate(dataset)["eval_loss"] for dataset in (None, pairs, None)] for trainer in trainers]
    assert losses[0] == losses[1]
    assert losses[0][0] != losses[0][1]
