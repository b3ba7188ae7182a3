"""Decoding steps that are recorded once and replayed: as CUDA graphs on a GPU, and as traces elsewhere."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trl.generation import cuda_graphs, grouped_generation, loop, replayed
from trl.generation.decoder import Turns

from .architectures import rollout_error
from .rollout_checks import generate
from .scripted_training import make_trainer
from .shrunk_models import shrunk_model
from .tiny_models import DEVICE, tiny_model, tiny_tokenizer


class Traces(TorchDispatchMode):
    """Like a graph, a trace repeats operations and no Python. Its first run stands for the first replay."""

    def __init__(self, device=None):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations.append((function, (args, kwargs or {}), function(*args, **kwargs or {})))
        return self.operations[-1][2]

    def record(self, step):
        self.operations = []
        with self:
            results = [output := step()]

        def replay():
            now = {}

            def current(tensor):
                return now.get(id(tensor), tensor)

            for function, inputs, before in [] if results else self.operations:
                args, kwargs = tree_map_only(torch.Tensor, current, inputs)
                result = function(*args, **kwargs)
                pairs = zip(before, result, strict=True) if isinstance(before, tuple | list) else [(before, result)]
                now |= {id(old): new for old, new in pairs}
            return results.pop() if results else now[id(output)]

        return replay

    def release(self):
        pass


@pytest.fixture
def graphs(monkeypatch):
    """Counts what it records."""

    class Counted(cuda_graphs.Graphs if DEVICE == "cuda" else Traces):
        recorded = 0

        def record(self, step):
            Counted.recorded += 1
            return super().record(step)

    monkeypatch.setattr(grouped_generation, "Graphs", Counted)
    if DEVICE == "cpu":
        monkeypatch.setattr(grouped_generation, "takes_graphs", lambda model: True)
        monkeypatch.setattr(loop, "GROUPED_CACHE_DEVICES", set())
    return Counted(torch.device(DEVICE))


@pytest.mark.parametrize("stretch", [4, 128])
@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "gemma4", "qwen3_5", "qwen3_vl", "lfm2", "falcon_h1", "youtu"]
)
def test_replayed_steps_give_each_sequences_own_logits(family, stretch, graphs, monkeypatch):
    monkeypatch.setattr(replayed, "STRETCH", stretch)
    monkeypatch.setattr(replayed, "FEWEST_TOKENS", 2)
    assert rollout_error(shrunk_model(family).to(DEVICE).eval(), loop.Loop(graphs=graphs)) < 1e-3
    assert graphs.recorded == 1 if stretch == 128 else graphs.recorded > 1


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_a_later_turn_goes_on_from_a_replayed_one(family, graphs):
    model, way = shrunk_model(family).eval(), {"custom_generate": loop.Loop(turns=Turns(), graphs=graphs)}
    rows = [[5, 6, 7] * 100, [8, 9] * 140]
    first = generate(model, rows, way, eos_token_id=[], max_new_tokens=12)[:, -12:].tolist()
    rows, sizes = [row + reply + [10, 11] for row, reply in zip(rows, first, strict=True)], []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape)):
        second = generate(model, rows, way, eos_token_id=[], max_new_tokens=12)
    assert sizes[0] == (2, 3) and graphs.recorded == 2
    assert torch.equal(second, generate(model, rows, eos_token_id=[], max_new_tokens=12))


def greedy(kind, model, **config):
    extras = {"processing_class": tiny_tokenizer()}
    trainer = make_trainer(kind, model, script=None, trainer_kwargs=extras, beta=0.0, **config)
    trainer.generation_config.do_sample = False
    before = trainer._generate(["5 6 7 8", "9"] * 2)[1]
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)  # as an engine may move the weights
    return before, trainer._generate(["5 6 7 8", "9"] * 2)[1]


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_trainer_replays_steps_on_the_weights_of_each_rollout(kind, graphs, caplog):
    before, after = greedy(kind, tiny_model())
    assert (before, after) == greedy(kind, tiny_model(), grouped_generation=False) and before != after
    assert graphs.recorded == 3 and "no CUDA graphs" not in caplog.text


def count_on_the_host(model):
    calls = []

    def shifted(module, args, kwargs):
        if kwargs["input_ids"].size(1) > 1:
            calls.clear()
            return None
        if calls and len(calls[0]) != len(kwargs["input_ids"]):
            calls.clear()
        calls.append(kwargs["position_ids"].clone() if not calls else calls[0])
        return args, kwargs | {"position_ids": calls[0] + (len(calls) - 1)}

    model.model.register_forward_pre_hook(shifted, with_kwargs=True)


def wait_for_the_device(model):
    model.model.norm.register_forward_hook(lambda module, args, output: output * (output.abs().max().item() > 0))


@pytest.mark.parametrize(
    "flaw",
    [
        count_on_the_host,
        pytest.param(wait_for_the_device, marks=pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")),
    ],
)
def test_a_step_that_cannot_be_replayed_is_found_and_run_as_usual(flaw, graphs, caplog):
    flaw(model := tiny_model())
    assert greedy("grpo", model)[0] == greedy("grpo", tiny_model(), grouped_generation=False)[0]
    assert "no CUDA graphs, because its self-check failed" in caplog.text and "grouped_generation: on" in caplog.text
    assert torch.rand(2, device=DEVICE).unique().numel() == 2


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("most_bytes_kept", [0, 2**28])
def test_rollouts_do_not_pile_up_memory(most_bytes_kept, graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_BYTES_KEPT", most_bytes_kept)
    model, reserved = tiny_model().eval(), []
    for _ in range(20):
        generate(model, kwargs={"custom_generate": loop.Loop(graphs=graphs)}, eos_token_id=[])
        reserved.append(torch.cuda.memory_reserved())
    assert graphs.recorded == 20 and reserved[-1] <= reserved[3]
