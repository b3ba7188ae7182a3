"""An agent's rollout of four turns, with the tool really called, and the tokens that each turn prefills."""

import json
from unittest.mock import patch

import pytest
import torch

from trl.generation import loop

from . import agent
from .scripted_training import make_trainer
from .tiny_models import tiny_model


def next_reply(conversation):
    """Doubles the last result three times, and then stops."""
    results = [int(part.split("</")[0]) for part in conversation.split("<tool_response>")[1:]]
    call = json.dumps({"name": "double", "arguments": {"number": [3, *results][-1]}})
    return ("Done." if len(results) == 3 else f"<tool_call>\n{call}\n</tool_call>") + "<|im_end|>"


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_each_token_of_four_turns_goes_through_the_model_once(model_type, tmp_path):
    extras = agent.setup(agent.save_agent(tmp_path))
    tokenizer = extras["processing_class"]
    settings = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 2048}
    model = tiny_model(model_type, **settings)
    trainer = make_trainer("grpo", model, script=None, trainer_kwargs=extras, max_completion_length=600)
    turns, replies, counts = [], [], []

    def scripted(processors, sequences, rows, logits):
        if not replies:
            turns.append((sequences[0].clone(), logits[0].clone()))
            replies.extend(tokenizer(next_reply(tokenizer.decode(sequences[0])))["input_ids"])
        return torch.full_like(logits, -torch.inf).index_fill(1, torch.tensor(replies.pop(0)).to(rows), 0)

    agent.RESULTS.clear()
    with patch.object(loop, "next_scores", scripted):
        trainer._generate_and_score_completions([{"prompt": agent.PROMPT}] * 4)  # and the self-check
        turns.clear()
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].shape)):
            rollout = trainer._generate_and_score_completions([{"prompt": agent.PROMPT}] * 4)

    assert agent.RESULTS[12:] == [6] * 4 + [12] * 4 + [24] * 4 and len(turns) == 4
    # Copies share all of their prefill. It is the prompt, each result, and the last token before each result.
    prefilled = sum(size.numel() for size in counts if size[1] > 1)
    assert prefilled == rollout["prompt_mask"][0].sum() + (rollout["tool_mask"][0] == 0).sum() + 3
    assert prefilled < 0.35 * sum(len(ids) for ids, _ in turns) and tokenizer.decode(
        rollout["completion_ids"][0]
    ).endswith("Done.<|im_end|>")
    for ids, logits in turns:
        torch.testing.assert_close(logits, model(ids[None].clone()).logits[0, -1].detach(), atol=1e-3, rtol=0)
    assert trainer._grouped_generation.turns is None  # the next rollout has other weights
