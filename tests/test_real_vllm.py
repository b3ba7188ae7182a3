"""GRPO and RLOO with a real vLLM, wherever one is installed. `make test-vllm` runs these."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from trl.import_utils import is_vllm_available

from .engine_scenarios import policy_trainer
from .processes import run_elsewhere
from .tiny_models import save_tiny_model, tiny_tokenizer


pytestmark = pytest.mark.skipif(not is_vllm_available(), reason="needs vLLM")
CONTEXT, MEMORY_SHARE = 64, 0.1


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    return save_tiny_model(tmp_path / "model", head_dim=32, initializer_range=0.1)  # vLLM has no kernel for 8


@pytest.fixture
def colocate():
    return {"vllm_max_model_length": CONTEXT, "vllm_gpu_memory_utilization": MEMORY_SHARE}


@pytest.fixture
def server(model):
    """It gets an adapter, through the disk. Whole weights would need NCCL and a second GPU."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --max_model_len {CONTEXT} --gpu_memory_utilization {MEMORY_SHARE}"
    options += " --enforce_eager true --enable-lora --max-lora-rank 8 --max-loras 2"
    command = [sys.executable, "-m", "trl.scripts.vllm_serve", "--model", model, *options.split()]
    with subprocess.Popen(command, env=os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as process:
        yield {"vllm_server_base_url": f"http://127.0.0.1:{port}", "vllm_server_timeout": 120, "lora": True}
        process.terminate()


@torch.no_grad()
def worst_shortfall(model, prompts, completion_ids):
    """How far a token's logit falls below the best one: 0 for this model's own greedy completions."""
    shortfalls = []
    for prompt, completion in zip(tiny_tokenizer()(prompts)["input_ids"], completion_ids, strict=True):
        logits = model(torch.tensor([prompt + completion[:-1]], device=model.device)).logits[0, len(prompt) - 1 :]
        shortfalls += (logits.amax(1) - logits[range(len(completion)), completion]).tolist()
    return max(shortfalls)


def train_and_evaluate(kind, model, **settings):
    evaluations = []

    def keep(prompts, completion_ids, **kwargs):
        evaluations.append((prompts, completion_ids))
        return {}

    settings |= {"use_vllm": True, "max_completion_length": 4, "use_cpu": not torch.cuda.is_available()}
    settings |= {"num_generations_eval": 2, "max_completion_length_eval": 6, "temperature_eval": 0}
    # A second round replaces prompt 10, and none is left for the others, so the second step keeps a flat group.
    settings |= {"dynamic_sampling": True, "dynamic_sampling_max_rounds": 2, "flat": (10, 13, 14, 15, 16, 17)}
    settings |= {"learning_rate": 10.0 if "lora" in settings else 0.5, "max_grad_norm": 0}  # far enough to show
    trainer = policy_trainer(kind, model, None, scripted=False, compute_metrics=keep, **settings)
    trainer.train()
    trainer.evaluate()
    trainer.args.temperature_eval = 1.0
    trainer.evaluate()
    trainer.evaluate()
    models = {"trained": trainer.model, "initial": AutoModelForCausalLM.from_pretrained(model)}
    return {
        "training": [logs for logs in trainer.state.log_history if "loss" in logs],
        "completions": [completion_ids for _, completion_ids in evaluations],
        "shortfall": {name: worst_shortfall(each, *evaluations[0]) for name, each in models.items()},
        "speed_ups": bool(trainer._scorer.shared(trainer.model)) and trainer._scorer.skips_flat_rows,
    }


@pytest.mark.parametrize("mode", ["colocate", "server"])
@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_training_and_evaluation(kind, mode, model, tmp_path, request):
    job = {"kind": kind, "model": model, "vllm_mode": mode, "output_dir": str(tmp_path / "output")}
    ((run,),) = run_elsewhere(train_and_evaluate, [job | request.getfixturevalue(mode)], tmp_path)
    assert run["speed_ups"]

    assert max(logs["completions/max_length"] for logs in run["training"]) == 4
    assert max(logs["dynamic_sampling/rounds"] for logs in run["training"]) == 2
    assert any(0 < logs["dynamic_sampling/filled_share"] < 1 for logs in run["training"])
    if kind == "grpo":  # vLLM computes in half precision
        assert all(logs["sampling/sampling_logp_difference/max"] < 0.1 for logs in run["training"])

    greedy, sampled, sampled_again = run["completions"]
    assert len(greedy) == 5 * 2 and greedy[::2] == greedy[1::2]
    assert run["shortfall"]["trained"] < 0.1 < 0.5 < run["shortfall"]["initial"]
    assert max(map(len, greedy + sampled)) == 6
    assert sampled == sampled_again and sampled[::2] != sampled[1::2]
