"""A stand-in for vLLM, behind TRL's real `VLLMGeneration` and, over loopback, its real client.

It samples from its own copy of the model. Its seeding and its refusals follow vLLM 0.23 to 0.35
(`sampling_params.py`, `v1/engine/parallel_sampling.py` and `v1/engine/input_processor.py`). It gets the weights
that TRL gathers for it by a plain copy, since the real transfer needs NCCL.
"""

import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from trl.generation import vllm_client, vllm_generation


class Engine:
    def __init__(self, folder, returns_candidates):
        # Built by hand, because under ZeRO-3 `from_pretrained` would shard it.
        self.model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder)).eval()
        self.returns_candidates = returns_candidates
        self.tokenizer, self.context = AutoTokenizer.from_pretrained(folder), self.model.config.max_position_embeddings
        self.requests = []  # (prompt, sampling parameters)
        self.unseeded = torch.Generator().manual_seed(0)
        self.lock = threading.Lock()

    def complete(self, prompt, params):
        """`n` completions, each a list of (token, log-probability, candidates)."""
        if params["temperature"] == 0 and params["n"] > 1:
            raise ValueError("refused: several greedy completions")
        if self.returns_candidates and (params["temperature"] == 0 or params["top_k"] <= 0):
            raise ValueError("refused: candidate sets need a temperature and a top_k")
        if "stop_strings" in params:
            raise TypeError("refused: vLLM has no `stop_strings`")
        seed = params.get("seed")
        with self.lock:
            self.requests.append((list(prompt), params))
            generators = [
                self.unseeded if seed is None else torch.Generator().manual_seed(seed + index)
                for index in range(params["n"])
            ]
            return [self._sample(list(prompt), params, generator) for generator in generators]

    @torch.no_grad()
    def _sample(self, ids, params, generator):
        steps = []
        while len(steps) < params["max_tokens"] and not (steps and ids[-1] in params["stop_token_ids"]):
            text = self.tokenizer.decode([token for token, _, _ in steps], params.get("skip_special_tokens", True))
            if len(ids) == self.context or any(stop in text for stop in params.get("stop", [])):
                break
            logits = self.model(torch.tensor([ids])).logits[0, -1] / (params["temperature"] or 1)
            if params["top_k"] > 0:
                logits = logits.masked_fill(logits < logits.topk(params["top_k"]).values[-1], -torch.inf)
            drawn = logits.softmax(0).multinomial(1, generator=generator) if params["temperature"] else logits.argmax()
            ids.append(int(drawn))
            steps.append((ids[-1], float(logits.log_softmax(0)[ids[-1]]), logits.isfinite().nonzero()[:, 0].tolist()))
        return steps

    def generate(self, prompts, sampling_params, use_tqdm):
        """`vllm.LLM.generate`"""
        each = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(prompts)
        return [
            SimpleNamespace(
                prompt_token_ids=prompt["prompt_token_ids"],
                outputs=[_colocated_output(steps) for steps in self.complete(prompt["prompt_token_ids"], params)],
            )
            for prompt, params in zip(prompts, each, strict=True)
        ]


def _colocated_output(steps):
    return SimpleNamespace(
        token_ids=[token for token, _, _ in steps],
        logprobs=[{token: SimpleNamespace(logprob=logprob, rank=1)} for token, logprob, _ in steps],
        sampling_mask=SimpleNamespace(token_ids=[candidates for _, _, candidates in steps]),
    )


def _choice(prompt, steps):
    tokens, logprobs, _ = zip(*steps, strict=True)
    names = [f"token_id:{token}" for token in tokens]
    logprobs = {"tokens": names, "token_logprobs": logprobs, "top_logprobs": [None] * len(steps)}
    return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs}


class _Handler(BaseHTTPRequestHandler):
    def reply(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        served = {"id": "stand-in", "max_model_len": self.server.engine.context}
        model_config = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
        self.reply({"data": [served], "vllm_config": {"model_config": model_config}})

    def do_POST(self):
        params = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if max(map(len, params["prompt"])) + params["max_tokens"] > self.server.engine.context:  # as 0.23 does
            return self.reply({"error": "refused: no room for max_tokens"}, 400)
        try:
            completions = [
                (p, steps) for p in params.pop("prompt") for steps in self.server.engine.complete(p, params)
            ]
        except ValueError as error:
            return self.reply({"error": str(error)}, 400)
        self.reply({"choices": [_choice(*completion) for completion in completions]})

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def vllm_stand_in(folder, mode, returns_candidates=False):
    """Yields the engine, and the settings that make a trainer use it."""
    engine = Engine(folder, returns_candidates)
    settings = {"use_vllm": True, "vllm_mode": mode}

    def is_available(min_version=None):
        return min_version is None

    def sync_weights(generation):
        weights = {name: weight.detach().clone() for name, weight in generation._iter_named_params()}
        engine.model.load_state_dict(weights)

    with ExitStack() as stack:
        for replacement in [
            patch.dict("os.environ"),  # a colocated engine sets the launcher's variables
            patch.multiple(vllm_generation, create=True, LLM=lambda **_: engine, SamplingParams=dict),
            patch.object(vllm_generation, "is_vllm_available", is_available),
            patch.object(vllm_client, "is_vllm_available", is_available),
            patch("trl.trainer.grpo_trainer.is_vllm_available", lambda min_version: returns_candidates),
            patch.object(vllm_client.VLLMClient, "init_communicator"),
            patch.object(vllm_generation.VLLMGeneration, "sync_weights", sync_weights),
        ]:
            stack.enter_context(replacement)
        if mode == "server":
            server = stack.enter_context(_Server(("127.0.0.1", 0), _Handler))
            server.engine = engine
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            settings["vllm_server_base_url"] = f"http://127.0.0.1:{server.server_port}"
        yield engine, settings
