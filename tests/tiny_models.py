"""Random two-layer models and a tokenizer and training settings for them, so that no test needs a hub."""

import os
import tempfile

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAD, EOS, IMAGE = 0, 1, 2
FIRST_WORD, VOCABULARY = 3, 64

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "pad_token_id": PAD,
    "eos_token_id": EOS,
    "bos_token_id": None,
    # Large weights make attention sharp, so that attending to a wrong token shows.
    "initializer_range": 0.2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED_EXPERTS = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_DELTA_RULE = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_DELTA_RULE |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_BY_MODEL_TYPE = {
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "dropout": 0.0}
    | {"init_std": 0.2, "forced_eos_token_id": None},
    "deepseek_v3": _ROUTED_EXPERTS
    | {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "glm4_moe": _ROUTED_EXPERTS,
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gpt_neo": {"attention_types": [[["global"], 2]], "num_layers": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_next": _EXPERTS | _DELTA_RULE | {"shared_expert_intermediate_size": 16},
    "seed_oss": {"attention_dropout": 0.0, "residual_dropout": 0.0},
}


def tiny_config(model_type="llama", **settings):
    return AutoConfig.for_model(model_type, **(_SIZES | _BY_MODEL_TYPE.get(model_type, {}) | settings))


def tiny_model(model_type="llama", attn_implementation=None, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        tiny_config(model_type, **settings), attn_implementation=attn_implementation
    )


def tiny_tokenizer():
    """Reads the word "17" as token 17."""
    words = ["<pad>", "<eos>", "<image>", *map(str, range(FIRST_WORD, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>", padding_side="left"
    )


def save_tiny_model(folder, model_type="llama", **settings):
    tiny_model(model_type, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def short_run(config_class, **settings):
    defaults = {
        "output_dir": os.path.join(tempfile.gettempdir(), "trl-tests"),
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
        "activation_checkpointing": False,
        "max_steps": 2,
        # Plain steps large enough to leave the old policy behind; Adam would magnify rounding in tiny gradients.
        "optim": "sgd",
        "learning_rate": 0.02,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    settings = defaults | settings
    if "activation_checkpointing" not in config_class.__dataclass_fields__:  # vLLM holds transformers back
        settings = {name.replace("activation_checkp", "gradient_checkp"): value for name, value in settings.items()}
    return config_class(**settings)


def random_words(rng, count):
    return [rng.randrange(FIRST_WORD, VOCABULARY) for _ in range(count)]


def as_text(words):
    return " ".join(map(str, words))


def relative_error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()


def flat_gradient(model):
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None])
