"""Compares both fast paths with each sequence run alone, on a shrunk model of any architecture.

`make sweep` runs this on all that the installed transformers has, and writes the lists and the table from the result.
"""

import random
import re
import resource
import sys
import textwrap
import warnings
from collections import defaultdict
from multiprocessing import Pool
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from trl.generation import loop
from trl.models.noise import disable_noise
from trl.prefix.carry import Carry
from trl.prefix.model import PrefixModel
from trl.prefix.tree import Layout, Tree

from .shrunk_models import decoder_types, shrunk_config, shrunk_model
from .tiny_models import DEVICE, PAD, random_words


_MOST_MEMORY = 6 * 2**30  # a size that was not shrunk then fails in its own process


def _rows():
    """Two prompts with a common start, and completions that part at once or later. One is a single token."""
    rng = random.Random(0)
    start, opening = random_words(rng, 5), random_words(rng, 2)
    prompts = [start + random_words(rng, 14), start + random_words(rng, 2), random_words(rng, 1)]
    endings = [[opening + random_words(rng, 9), opening + random_words(rng, 3), [9]], [[7], [8, 9]], [[5, 6]]]
    return [(prompt, ending) for prompt, own in zip(prompts, endings, strict=True) for ending in own]


def _error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def _alone(model, tokens):
    return model(input_ids=torch.tensor([tokens], device=DEVICE), use_cache=False).logits[0]


def _gradient(model):
    gradient = torch.cat(
        [torch.zeros_like(p).flatten() if p.grad is None else p.grad.flatten() for p in model.parameters()]
    )
    model.zero_grad()
    return gradient


def _loss(logits, prompt, ending):
    return logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(ending)), ending].sum() * (sum(ending) % 5 - 2.5)


def tree_error(model):
    """Of the gradient of three passes that carry a prompt, with activation checkpointing where the model has it."""
    rows, tree, shared, states = _rows(), Tree(), PrefixModel(model), {}
    sum(_loss(_alone(model, prompt + ending), prompt, ending) for prompt, ending in rows).backward()
    expected = _gradient(model)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    stem = tree.add(np.array(rows[0][0][:-1]))
    last_nodes = [tree.add(np.array(prompt + ending)) for prompt, ending in rows]
    for own, carried, kept in [([0, 3], [], stem.path), ([2], stem.path, []), ([1, 0, 4, 5], [], [])]:
        layout = Layout([last_nodes[row] for row in own], carried)
        logits = shared.run(model, Carry(states, layout, kept), torch.device(DEVICE)).logits[0]
        logits = torch.cat([logits, logits.new_zeros(len(layout.positions) - layout.length, logits.size(1))])
        losses = [
            _loss(logits[layout.slots(last_nodes[row].path)], *rows[row]) / (2 if row == 0 else 1) for row in own
        ]
        sum(losses).backward()
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_disable()
    return _error(_gradient(model), expected)


@torch.no_grad()
def rollout_error(model, way, **settings):
    """Of the log-probabilities that the loop draws from, when it is made to draw the rows' own completions."""
    rows, drawn_from = _rows(), defaultdict(list)
    width = max(len(prompt) for prompt, _ in rows)
    ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt, _ in rows], device=DEVICE)

    def scripted(processors, sequences, live, logits):
        scores = torch.full_like(logits, -torch.inf)
        for place, row in enumerate(live.tolist()):
            drawn_from[row].append(logits[place])
            scores[place, [*rows[row][1], 1][min(len(drawn_from[row]) - 1, len(rows[row][1]))]] = 0
        return scores

    config = transformers.GenerationConfig(
        max_new_tokens=12, do_sample=True, pad_token_id=PAD, eos_token_id=1, **settings
    )
    with patch.object(loop, "next_scores", scripted):
        inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
        model.generate(**inputs, generation_config=config, custom_generate=way)
    expected = torch.cat([_alone(model, prompt + ending)[len(prompt) - 1 :] for prompt, ending in rows])
    actual = torch.stack([each for row, (_, ending) in enumerate(rows) for each in drawn_from[row][: len(ending) + 1]])
    is_allowed = expected > -1e30
    return float((actual.log_softmax(1) - expected.log_softmax(1))[is_allowed].abs().max())


def variants(model_type):
    """The model as its defaults have it, then with any windows that it can have and with eager attention."""
    models = [shrunk_model(model_type)]
    try:
        models.append(shrunk_model(model_type, "eager", windows=True))
        _alone(models[-1].to(DEVICE), [3, 4])
    except Exception:  # the architecture has the setting, but refuses such layers
        models[1:] = [shrunk_model(model_type, "eager")]
    for model in models:
        disable_noise(model)
    return [model.to(DEVICE).train() for model in models]


def tree_fault(model):
    try:
        error = tree_error(model)
    except Exception as failure:
        if "mix tokens by another way" in str(failure):
            return "its layers take neither transformers' attention interface nor its cache"
        if isinstance(failure, KeyError):
            return "its layers do not pass keyword arguments on to their attention"
        return "its code fails on a tree, which has no attention mask"
    return None if error < 1e-4 else "its results differ on a tree"


def rollout_fault(model, has_tree):
    try:
        with patch.object(loop, "SHARED_PREFIXES", {model.config.model_type} if has_tree else set()):
            error = max(rollout_error(model, loop.Loop(each)) for each in {False, loop.takes_grouped_cache(model)})
    except Exception:
        return "its cache cannot be forked and cut, or it needs inputs of its own"
    return None if error < 1e-3 else "its results differ in a padded batch with a cache"


def faults(model_type):
    """Why it cannot share prefixes, and why it cannot take the loop."""
    try:
        if shrunk_config(model_type).is_encoder_decoder:
            return None
        models = variants(model_type)
        for model in models:
            _alone(model, [3, 4, 5]).sum().backward()
            model.zero_grad()
    except Exception:
        return ("it could not be shrunk, so it is untested",) * 2
    on_tree = next(filter(None, map(tree_fault, models)), None)
    return on_tree, next(filter(None, (rollout_fault(model, not on_tree) for model in models)), None)


def _set_of(name, comment, types):
    words = textwrap.indent(textwrap.fill(" ".join(types), 114, break_on_hyphens=False), "    ")
    return f'# {comment}\n{name} = frozenset(\n    """\n{words}\n    """.split()\n)\n'


def _table(found, column):
    by_fault = defaultdict(list)
    for model_type, both in found.items():
        by_fault[both[column]].append(f"`{model_type}`")
    rows = [
        f"| {f'off: {fault}' if fault else '**on**'} | {', '.join(by_fault[fault])} |"
        for fault in sorted(by_fault, key=lambda f: f or "")
    ]
    return "\n".join(["| | `model_type` |", "|---|---|", *rows])


def _write(found, root):
    version = f"transformers {transformers.__version__}"
    passed = [[name for name, both in found.items() if both[column] is None] for column in (0, 1)]
    (root / "trl/prefix/architectures.py").write_text(
        f'"""Written by `make sweep`, with {version}. Any other architecture falls back."""\n\n'
        + _set_of("SHARED_PREFIXES", "A tree gives the gradient of each sequence run alone.", passed[0])
        + _set_of("GROUPED_ROLLOUTS", "The decoding loop gives the logits of each sequence run alone.", passed[1])
    )
    page = root / "docs/architectures.md"
    introduction = page.read_text().split("## Shared prompts")[0]
    tables = f"## Shared prompts\n\n{_table(found, 0)}\n\n## Grouped rollouts\n\n{_table(found, 1)}\n"
    page.write_text(re.sub(r"transformers \d[\d.]*\d", version, introduction) + tables)


def _quietly(model_type):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    found = faults(model_type)
    sys.stderr.write(f"{model_type} {found}\n")
    return found


if __name__ == "__main__":
    with Pool(maxtasksperchild=1) as pool:
        types = sys.argv[1:] or decoder_types()
        results = {name: found for name, found in zip(types, pool.imap(_quietly, types), strict=True) if found}
    if not sys.argv[1:]:
        _write(results, Path(__file__).parents[1])
