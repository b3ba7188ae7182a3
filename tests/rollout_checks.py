"""Uneven groups of prompts, and our loop beside transformers' on them."""

import random
from unittest.mock import patch

import torch
from transformers import GenerationConfig, LogitsProcessorList

from trl.generation import loop

from .tiny_models import DEVICE, EOS, PAD, random_words, tiny_tokenizer


GROUPED = {"custom_generate": loop.Loop(is_grouped=DEVICE == "cpu")}
OWN_CACHE = {"custom_generate": loop.Loop()}
rng = random.Random(0)
STEM = random_words(rng, 9)
DISTINCT = [
    STEM + random_words(rng, 14),
    STEM + random_words(rng, 2),
    STEM,
    random_words(rng, 1),
    random_words(rng, 30),
]
# Uneven groups, as where one spans two processes, and not all next to each other.
PROMPTS = [DISTINCT[index] for index in (0, 0, 0, 1, 1, 1, 1, 2, 3, 3, 4, 4, 4, 0)]
ENDS = [EOS, 7, 8, 9]


def generate(model, rows=PROMPTS, kwargs=None, **settings):
    inputs = tiny_tokenizer().pad({"input_ids": rows}, return_tensors="pt").to(DEVICE)
    settings = {"max_new_tokens": 24, "pad_token_id": PAD, "eos_token_id": ENDS, "do_sample": False} | settings
    return model.to(DEVICE).generate(**inputs, generation_config=GenerationConfig(**settings), **(kwargs or {}))


def completions(sequences, rows=PROMPTS):
    tails = sequences[:, max(map(len, rows)) :].tolist()
    return [tail[: next((i + 1 for i, token in enumerate(tail) if token in ENDS), None)] for tail in tails]


def assert_same_probabilities(model, rows=PROMPTS, tolerance=1e-4, way=GROUPED, **settings):
    """The loop draws from the log-probabilities that `generate` has after the same tokens."""
    drawn_from = []
    score = loop.next_scores

    def recording(processors, sequences, live, logits):
        scores = score(processors, sequences, live, logits)
        drawn_from.append(dict(zip(live.tolist(), scores.log_softmax(1), strict=True)))
        return scores

    settings = {"do_sample": True, "top_k": 0} | settings
    torch.manual_seed(0)
    with patch.object(loop, "next_scores", recording):
        sequences = generate(model, rows, way, **settings)
    lengths = [len(ids) for ids in completions(sequences, rows)]
    assert len(set(lengths)) > 2

    expected = []
    apply_processors = LogitsProcessorList.__call__

    def replaying(processors, so_far, logits):
        expected.append(apply_processors(processors, so_far, logits).log_softmax(1))
        return torch.full_like(logits, -torch.inf).scatter(1, sequences[:, so_far.size(1), None], 0)

    with patch.object(LogitsProcessorList, "__call__", replaying):
        replayed = generate(model, rows, **settings)
    assert torch.equal(replayed, sequences[:, : replayed.size(1)])
    places = [(step, row) for row, length in enumerate(lengths) for step in range(length)]
    ours, theirs = (torch.stack([each[step][row] for step, row in places]) for each in (drawn_from, expected))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
