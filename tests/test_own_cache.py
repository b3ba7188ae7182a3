"""Rollouts with the model's own cache: their work and their state beside transformers', and the compiled step."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import CompileConfig, GenerationConfig

from trl.generation import loop
from trl.generation.decoder import Turns
from trl.prefix.mixers.recurrent import cache_argument

from .architectures import rollout_error
from .scripted_training import make_trainer
from .shrunk_models import shrunk_model
from .tiny_models import DEVICE, PAD, random_words, tiny_model, tiny_tokenizer


FAMILIES = ["qwen3_5", "nemotron_h", "lfm2", "gemma4", "qwen3_vl", "deepseek_v3"]


def generate(model, rows, way=None, **settings):
    width = max(map(len, rows))
    ids = torch.tensor([[PAD] * (width - len(row)) + row for row in rows], device=DEVICE)
    config = GenerationConfig(**{"pad_token_id": PAD, "eos_token_id": [], "do_sample": True, "top_k": 0} | settings)
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long(), "custom_generate": way}
    return model.to(DEVICE).generate(**inputs, generation_config=config)[:, width:]


def groups(*lengths, copies=8):
    rng = random.Random(0)
    return [prompt for prompt in [random_words(rng, length) for length in lengths] for _ in range(copies)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rollout_on_long_prompts_takes_under_a_third_of_the_multiplications(family):
    def multiplications(way):
        with FlopCounterMode(display=False) as counter:
            generate(model, groups(120, 100), way, max_new_tokens=6)
        return counter.get_total_flops()

    model = shrunk_model(family, "eager").eval().requires_grad_(False)
    assert multiplications(loop.Loop()) <= 0.3 * multiplications(None)


def test_a_step_seldom_moves_the_earlier_keys_and_gives_transformers_tokens():
    model, rows, places = tiny_model("qwen3_5_text").eval(), groups(40, 31, copies=1), []

    def note(module, args, outputs):
        places.append(outputs.past_key_values.layers[1].keys)  # kept, so that no address is used again

    with model.register_forward_hook(note):
        ours = generate(model, rows, loop.Loop(), max_new_tokens=70, do_sample=False)
    assert len(places) == 70 and len({keys.data_ptr() for keys in places}) <= 4
    assert torch.equal(ours, generate(model, rows, max_new_tokens=70, do_sample=False))


class Operations(TorchDispatchMode):
    count = waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        self.waits += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "gemma3_text"])
def test_a_token_takes_no_more_operations_or_state_than_in_transformers_loop(family):
    def observe(way, tokens):
        sizes = []

        def measure(module, args, outputs):
            values = [value for layer in outputs[cache_argument(model)].layers for value in vars(layer).values()]
            values += [each for value in values if isinstance(value, dict) for each in value.values()]
            sizes.append(sum(value.nbytes for value in values if isinstance(value, torch.Tensor)))

        # Inference mode would hide what composite operations consist of.
        with model.register_forward_hook(measure), patch("torch.inference_mode", torch.no_grad), Operations() as seen:
            generate(model, groups(12, 9), way, max_new_tokens=tokens, eos_token_id=999)
        return np.array([seen.count, seen.waits, max(sizes)])

    model = shrunk_model(family).eval()
    ours, theirs = ([observe(way, tokens) for tokens in (3, 7)] for way in (loop.Loop(), None))
    assert ((ours[1] - ours[0])[:2] <= (theirs[1] - theirs[0])[:2]).all() and ours[1][2] <= theirs[1][2]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "nemotron_h", "gemma4_text", "falcon_h1", "grouped"])
def test_a_later_turn_prefills_only_its_new_tokens_and_draws_as_from_the_whole_text(family):
    model, rng = shrunk_model(family.replace("grouped", "llama")).eval(), random.Random(0)
    way, rows = (
        loop.Loop(is_grouped=family == "grouped" and DEVICE == "cpu", turns=Turns()),
        groups(300, 290, copies=2),
    )
    for turn in range(3):
        sizes, logits = [], []
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape)):  # noqa: B023
            with patch.object(loop, "next_scores", lambda *args: logits.append(args[3]) or args[3].float()):  # noqa: B023
                completions = generate(model, rows, way, max_new_tokens=5, eos_token_id=list(range(3, 30))).tolist()
        with torch.no_grad():
            expected = [model(input_ids=torch.tensor([row], device=DEVICE)).logits[0, -1] for row in rows]
        torch.testing.assert_close(logits[0], torch.stack(expected), atol=1e-4, rtol=0)
        if turn:  # each row's last sampled token, and the tool's answer
            assert sum(size.numel() for size in sizes if size[1] > 1) == sum(1 + len(each) for each in answers)  # noqa: F821
        ends = [next((place for place, token in enumerate(ids) if 3 <= token < 30), 4) + 1 for ids in completions]
        answers = [random_words(rng, length) for length in (4, 9, 4, 2)][: len(rows) - turn]
        rows = [
            row + ids[:end] + answer for row, ids, end, answer in zip(rows, completions, ends, answers, strict=False)
        ]


def compiling(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
def test_the_compiled_step_is_one_graph_without_a_wait_and_gives_each_sequences_own_logits(family):
    model, graphs = (
        shrunk_model(
            family, num_hidden_layers=2, layer_types=None if family == "qwen3" else ["conv", "full_attention"]
        ).eval(),
        [],
    )
    assert rollout_error(model.to(DEVICE), loop.Loop(), **compiling(graphs)) < 1e-3
    calls = {str(node.target) for graph in graphs for node in graph.graph.nodes}
    assert 0 < len(graphs) <= 4 and not calls & {"item", "tolist", "nonzero", "cpu"}


def test_new_weights_and_prompt_lengths_compile_nothing_once_the_sizes_have_been_seen():
    model, graphs, sizes = tiny_model(num_hidden_layers=1).eval(), [], set()
    settings = compiling(graphs) | {"max_new_tokens": 40, "eos_token_id": list(range(3, 12))}
    step = loop.OwnCacheDecoder.step

    def recording(decoder, tokens):
        sizes.add(len(tokens))
        return step(decoder, tokens)

    with patch.object(loop.OwnCacheDecoder, "step", recording):
        while len(sizes) < 4:
            generate(model, groups(30, 7), loop.Loop(), **settings)
        compiled = len(graphs)
        for lengths in [(11, 29), (5, 5), (30, 18)]:
            model.lm_head.weight.data.mul_(1.1)
            generate(model, groups(*lengths), loop.Loop(), **settings)
    assert sizes == {16, 8, 4, 2} and len(graphs) == compiled


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_trainer_with_a_static_cache_takes_the_loop(kind, caplog):
    def greedy(**config):
        extras = {"processing_class": tiny_tokenizer()}
        trainer = make_trainer(kind, tiny_model(), script=None, trainer_kwargs=extras, beta=0.0, **config)
        trainer.generation_config.do_sample = False
        return trainer._generate(["5 6 7 8", "9"] * 2)[1]

    assert greedy(cache_implementation="static") == greedy(grouped_generation=False)
    assert "grouped_generation: on" in caplog.text


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_trainer_compiles_its_step_only_once_that_is_switched_on(kind):
    graphs, extras = [], {"processing_class": tiny_tokenizer()}
    model = tiny_model(num_hidden_layers=1)
    trainer = make_trainer(kind, model, script=None, trainer_kwargs=extras, beta=0.0, cache_implementation="static")
    vars(trainer.generation_config).update(compiling(graphs), do_sample=False)
    plain = trainer._generate(["5 6 7 8", "9"])[1]
    assert not graphs
    trainer.generation_config.disable_compile = False
    assert trainer._generate(["5 6 7 8", "9"])[1] == plain and graphs


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_cache_that_is_wrong_here_is_found_before_the_first_rollout(kind, caplog, monkeypatch):
    def weights(**config):
        extras = {"processing_class": tiny_tokenizer()}
        trainer = make_trainer(
            kind, shrunk_model("lfm2"), script=None, trainer_kwargs=extras, beta=0.0, max_steps=1, **config
        )
        trainer.train()
        return trainer.model.state_dict()

    keep = loop.OwnCacheDecoder.keep
    monkeypatch.setattr(loop.OwnCacheDecoder, "keep", lambda decoder, places: keep(decoder, places[::-1]))
    torch.testing.assert_close(weights(), weights(grouped_generation=False))
    assert "grouped_generation: off, because its self-check failed here (logits differ by" in caplog.text
