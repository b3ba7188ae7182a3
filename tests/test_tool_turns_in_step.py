"""A process without tool calls goes on generating for as long as another, which needs its weights, has some."""

from unittest.mock import patch

import pytest

from trl.trainer import grpo_trainer

from . import agent
from .scripted_training import make_trainer


@pytest.mark.parametrize(("sharding", "rows"), [({}, [4]), ({"zero_stage": 3}, [4, 1, 1])])
def test_a_process_without_calls_takes_the_turns_of_another(sharding, rows, tmp_path):
    model = agent.save_agent(tmp_path)
    trainer = make_trainer("grpo", model, script=None, trainer_kwargs=agent.setup(model), max_completion_length=3)
    trainer.model.train()
    vars(trainer._dist).update(sharding)
    other_has_calls, gather = iter([True, True, False]), grpo_trainer.gather_object

    def with_the_other(own):
        return [False, next(other_has_calls)] if own == [False] and own[0] is False else gather(own)

    with (
        patch.object(grpo_trainer, "gather_object", with_the_other),
        patch.object(trainer.model, "generate", wraps=trainer.model.generate) as generate,
    ):
        completions = trainer._generate([agent.PROMPT] * 4)[1]
    calls = [
        call.kwargs
        for call in generate.call_args_list
        if call.kwargs["generation_config"] is trainer.generation_config
    ]
    assert [len(call["input_ids"]) for call in calls] == rows
    assert len(completions) == 4 and max(map(len, completions)) <= 3
