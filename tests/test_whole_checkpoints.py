"""After a kill during a save, a run resumes from the last whole checkpoint."""

import logging

import pytest
import torch

from .killed_run import kill_during_save, saving_trainer
from .tiny_models import save_tiny_model


every_trainer = pytest.mark.parametrize("kind", ["grpo", "rloo", "reward"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def final_weights(resume=None, **job):
    trainer = saving_trainer(**job)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.state_dict()


@every_trainer
@pytest.mark.parametrize("point", ["after the weights", "within the state"])
def test_a_killed_run_resumes_from_the_checkpoint_before_and_says_so(kind, llama, tmp_path, point, caplog):
    job = {"kind": kind, "model": llama, "folder": tmp_path / "killed", "save_total_limit": 1}
    kill_during_save(point, 3, **job)
    assert (tmp_path / "killed/checkpoint-3/model.safetensors").is_file()
    with caplog.at_level(logging.WARNING):
        resumed = final_weights(True, **job)
    assert "checkpoint-2, because the save of checkpoint-3 did not finish" in caplog.text
    torch.testing.assert_close(resumed, final_weights(**job | {"folder": tmp_path / "whole"}), atol=0, rtol=0)


def test_a_checkpoint_that_was_being_overwritten_is_not_taken_for_whole(llama, tmp_path, caplog):
    job = {"kind": "grpo", "model": llama, "folder": tmp_path, "max_steps": 2}
    final_weights(**job, seed=1)
    kill_during_save("after the weights", 2, **job)
    with caplog.at_level(logging.WARNING):
        resumed = final_weights(True, **job)
    assert "the save of checkpoint-2 did not finish" in caplog.text
    torch.testing.assert_close(resumed, final_weights(**job), atol=0, rtol=0)


@every_trainer
def test_an_unfinished_checkpoint_is_never_loaded(kind, llama, tmp_path):
    job = {"kind": kind, "model": llama, "folder": tmp_path, "max_steps": 2}
    expected = final_weights(**job)
    (tmp_path / "checkpoint-2/trainer_state.json").unlink()
    with pytest.raises(ValueError, match="Cannot resume from .*checkpoint-2, .* beside it is .*checkpoint-1"):
        final_weights(str(tmp_path / "checkpoint-2"), **job)
    torch.testing.assert_close(final_weights("true", **job), expected, atol=0, rtol=0)  # as the command line has it

    for state in tmp_path.glob("*/trainer_state.json"):
        state.unlink()
    with pytest.raises(ValueError, match="The save of checkpoint-2, checkpoint-1 did not finish. To start afresh"):
        final_weights(True, **job)
