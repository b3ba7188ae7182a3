"""One scoring pass with shared prompts, against the model's plain logits for each row."""

import functools
import random

import pytest
import torch
from accelerate import Accelerator
from transformers import modeling_flash_attention_utils

from trl import GRPOConfig
from trl.prefix.mixers import attention, attention_calls
from trl.scoring.tokens import TokenScorer
from trl.trainer.utils import add_fused_lm_head

from .by_hand import log_probabilities
from .tiny_models import (
    DEVICE,
    PAD,
    VOCABULARY,
    flat_gradient,
    random_words,
    relative_error,
    short_run,
    tiny_config,
    tiny_model,
)


# Learned and rotary positions, windows, soft-capping, sinks, latent attention and experts. `make sweep` runs all.
ATTENTION_KINDS = ["llama", "gpt2", "mistral", "qwen3", "gemma2", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_moe"]
WINDOW = 6
# (prompt length, completion lengths): stems longer and shorter than their completions, a lone row, no stem at all
GROUPS = [(19, [7, 1, 0, 12]), (3, [12, 9, 2]), (11, [5]), (1, [4, 1]), (8, [0, 0])]


def padded_batch(groups=GROUPS):
    rng = random.Random(0)
    prompts = [random_words(rng, length) for length, _ in groups]
    rows = [(p, random_words(rng, n)) for p, (_, lengths) in zip(prompts, groups, strict=True) for n in lengths]
    rng.shuffle(rows)
    left, right = max(len(p) for p, _ in rows) + 1, max(len(c) for _, c in rows) + 1
    input_ids = torch.tensor(
        [[PAD] * (left - len(p)) + p + c + [PAD] * (right - len(c)) for p, c in rows], device=DEVICE
    )
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}, right


def prepared(model):
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    scorer_of(model.to(DEVICE).train())  # so that its self-check is over before a test counts anything
    return model


@functools.cache
def scorer_of(model):
    scorer = TokenScorer(short_run(GRPOConfig), Accelerator(cpu=DEVICE == "cpu"), lambda *sample: None, model)
    scorer.share_policy(None, aux_loss=False)
    assert scorer.shared(model)
    return scorer


def shared_scores(model, batch, completion_length, scorer=None, batch_size=None):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    labels[:, :-completion_length] = -100
    outputs = (scorer or scorer_of(model))(model, labels, batch_size, **batch)
    return outputs.log_probs[:, -completion_length:], outputs.entropy[:, -completion_length:]


def plain_scores(model, batch, completion_length):
    mask = batch["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(input_ids=batch["input_ids"], attention_mask=mask, position_ids=positions, use_cache=False).logits
    log_probs = logits[:, -completion_length - 1 : -1].float().log_softmax(-1)
    chosen = log_probs.gather(-1, batch["input_ids"][:, -completion_length:, None])[..., 0]
    mask = batch["attention_mask"][:, -completion_length:]
    return chosen * mask, -(log_probs.exp() * log_probs).sum(-1) * mask


def gradient_of(model, log_probs, entropy):
    weights = torch.randn(2, *log_probs.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    model.zero_grad()
    (weights * torch.stack([log_probs, entropy])).sum().backward()
    return flat_gradient(model)


def assert_exact(model, reference=None, groups=GROUPS):
    batch, completion_length = padded_batch(groups)
    reference = reference or model
    expected = plain_scores(reference, batch, completion_length)
    expected_gradient = gradient_of(reference, *expected)
    actual = shared_scores(model, batch, completion_length)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert relative_error(gradient_of(model, *actual), expected_gradient) < 1e-4
    with torch.no_grad():  # in several passes, which carry the prompts
        torch.testing.assert_close(
            shared_scores(model, batch, completion_length, batch_size=1), expected, atol=1e-4, rtol=0
        )


def windowed(model_type):
    settings = {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1}
    if "layer_types" in tiny_config(model_type).to_dict():
        settings["layer_types"] = ["sliding_attention", "full_attention"]
    return settings


@pytest.mark.parametrize("implementation", [None, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize("window", ["default", "size only", "on"])
@pytest.mark.parametrize("model_type", ATTENTION_KINDS)
def test_each_kind_of_attention_is_exact(model_type, window, implementation):
    settings = {"default": {}, "size only": {"sliding_window": WINDOW}, "on": windowed(model_type)}[window]
    model = tiny_model(model_type, implementation, **settings)
    assert_exact(prepared(model))


@pytest.mark.parametrize("model_type", ["mistral", "qwen3", "qwen3_moe", "gemma2", "gemma3_text"])
def test_the_window_of_those_tests_changes_the_scores(model_type):
    narrow = tiny_model(model_type, **windowed(model_type))
    wide = tiny_model(model_type, **windowed(model_type) | {"sliding_window": 500})
    scores = [plain_scores(model.to(DEVICE), *padded_batch())[0] for model in (narrow, wide)]
    assert (scores[0] - scores[1]).abs().max() > 0.01


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling_that_ignores_the_length_is_exact(rope):
    model = tiny_model(rope_parameters=rope | {"rope_theta": 100.0})
    assert_exact(prepared(model))


@pytest.mark.parametrize("call_cost", [0, 50, 10**9])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_any_split_into_kernel_calls_is_exact(monkeypatch, model_type, call_cost):
    monkeypatch.setattr(attention_calls, "_CPU_CALL_COST", call_cost)
    monkeypatch.setattr(attention_calls, "_ACCELERATOR_CALL_COST", call_cost)
    monkeypatch.setattr(attention, "_MOST_COPIES", 1)
    model = prepared(tiny_model(model_type, sliding_window=WINDOW))
    rng = random.Random(call_cost)
    for _ in range(10):
        assert_exact(
            model, groups=[(rng.randint(1, 30), rng.choices(range(1, 30), k=rng.randint(1, 5))) for _ in range(3)]
        )


def varlen_stand_in(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    """What flash attention documents for `flash_attn_varlen_func`: the last query lines up with the last key."""
    assert causal and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    query_lengths, key_lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max_seqlen_q, max_seqlen_k) == (max(query_lengths), max(key_lengths))
    k, v = (states.repeat_interleave(q.size(1) // states.size(1), dim=1) for states in (k, v))
    outputs = []
    for queries, keys, values in zip(q.split(query_lengths), k.split(key_lengths), v.split(key_lengths), strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * (softmax_scale or q.size(-1) ** -0.5)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        positions = torch.arange(len(keys), device=q.device)
        distance = positions[-len(queries) :, None] - positions
        reach = len(keys) if window_size[0] < 0 else window_size[0]
        scores = scores.masked_fill((distance < 0) | (distance > reach), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if s_aux is not None:
            total = torch.logaddexp(total, s_aux[:, None, None])
        outputs.append(torch.einsum("hqk,khd->qhd", (scores - total).exp(), values))
    return torch.cat(outputs)


# transformers cannot run GPT-2's flash attention in fp32.
@pytest.mark.parametrize("model_type", sorted({*ATTENTION_KINDS} - {"gpt2"}))
def test_flash_attention_is_given_the_right_sequences(monkeypatch, model_type):
    asked_for = set()

    def import_stand_in(implementation, *args, **kwargs):
        asked_for.add(implementation)
        return None, varlen_stand_in, None, None, None

    monkeypatch.setattr(modeling_flash_attention_utils, "_lazy_imports", import_stand_in)
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    model, reference = (prepared(tiny_model(model_type, "eager", **windowed(model_type))) for _ in range(2))
    model.config._attn_implementation = "flash_attention_2"
    assert_exact(model, reference)
    assert asked_for == {"flash_attention_2"}


def test_the_model_reads_each_prompt_once_and_no_padding():
    model = prepared(tiny_model())
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel()))
    shared_scores(model, *padded_batch([(19, [7, 1, 0, 12]), (3, [12, 9, 2]), (8, [0, 0])]))
    assert lengths == [(19 + 6 + 0 + 11) + (3 + 11 + 8 + 1)]  # a last token predicts nothing


def test_attention_grows_with_the_number_of_groups_and_not_with_its_square(monkeypatch):
    monkeypatch.setattr(attention_calls, "_ACCELERATOR_CALL_COST", attention_calls._CPU_CALL_COST)
    sdpa, pairs = torch.nn.functional.scaled_dot_product_attention, []

    def counting_sdpa(query, key, *args, **kwargs):
        pairs.append(query.size(0) * query.size(2) * key.size(2))
        return sdpa(query, key, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting_sdpa)
    model = prepared(tiny_model(num_hidden_layers=1))
    shared_scores(model, *padded_batch([(41, [10] * 4)] * 20))
    assert sum(pairs) < 20 * 2 * (41 + 4 * 10) ** 2


def test_a_vocabulary_of_several_head_tiles_is_exact():
    assert_exact(prepared(tiny_model(vocab_size=5000)))


def test_candidate_sets_follow_their_tokens():
    model = prepared(tiny_model())
    batch, completion_length = padded_batch()
    tokens = batch["input_ids"]
    support_ids = torch.stack([tokens, (tokens + 7) % VOCABULARY], dim=-1)
    logits = model(**batch).logits[:, -completion_length - 1 : -1]
    expected = logits.gather(-1, support_ids[:, -completion_length:]).log_softmax(-1)[..., 0]
    actual, _ = shared_scores(model, batch | {"support_ids": support_ids}, completion_length)
    torch.testing.assert_close(actual, expected * batch["attention_mask"][:, -completion_length:], atol=1e-4, rtol=0)


def test_a_batch_of_empty_completions_gives_every_weight_a_zero_gradient():
    model = prepared(tiny_model())
    log_probs, entropy = shared_scores(model, *padded_batch([(5, [0, 0]), (1, [0])]))
    assert not log_probs.any() and not entropy.any()
    log_probs.sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("column", [3, 7], ids=["prompt", "completion"])
def test_a_masked_token_is_left_out_of_its_row(column):
    model = prepared(tiny_model("gpt2"))
    batch, completion_length = padded_batch([(5, [4])])
    batch["attention_mask"][0, column] = 0
    tokens = batch["input_ids"][batch["attention_mask"] == 1].tolist()
    start = 4 if column == 3 else 5
    actual = shared_scores(model, batch, completion_length)[0]
    torch.testing.assert_close(actual[actual != 0], log_probabilities(model, tokens[:start], tokens[start:]))


def test_a_model_that_was_not_set_up_runs_its_padded_batch():
    other, shapes = prepared(tiny_model()), []
    other.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    batch, completion_length = padded_batch()
    shared_scores(other, batch, completion_length, scorer_of(prepared(tiny_model())))
    assert shapes == [batch["input_ids"].shape]


def test_the_first_entropies_of_a_group_tie_exactly():
    _, entropy = shared_scores(prepared(tiny_model()), *padded_batch([(19, [3] * 37)]))
    assert len(set(entropy[:, 0].tolist())) == 1


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_what_is_kept_for_the_backward_pass_holds_no_copy_of_a_prompt_for_each_completion(implementation):
    def kept_bytes(completions):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            shared_scores(model, *padded_batch([(400, [3] * completions)]))
        return sum(storage.nbytes() for storage in storages.values())

    model = prepared(tiny_model(attn_implementation=implementation))
    assert kept_bytes(32) < 1.25 * kept_bytes(2)  # it has 15% more tokens


def test_attention_that_bypasses_the_interface_is_refused():
    model = prepared(tiny_model())
    model.model.layers[1].self_attn.forward = lambda hidden_states, **kwargs: (hidden_states, None)
    with pytest.raises(RuntimeError, match="(?s)LlamaForCausalLM.*share_prompts=False"):
        shared_scores(model, *padded_batch())
    assert model.config._attn_implementation == "sdpa"


def test_a_failure_inside_attention_leaves_the_model_usable():
    def fail(*args):
        raise torch.OutOfMemoryError

    model = prepared(tiny_model())
    with model.model.layers[1].self_attn.q_proj.register_forward_pre_hook(fail), pytest.raises(torch.OutOfMemoryError):
        shared_scores(model, *padded_batch())
    assert model.config._attn_implementation == "sdpa"
    assert_exact(model)
