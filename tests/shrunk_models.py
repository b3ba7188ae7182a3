"""Any decoder of transformers with a few small layers of each of its kinds, and windows that short rows outgrow."""

import copy
import inspect
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from .tiny_models import EOS, PAD


LAYERS, WINDOW, VOCABULARY = 4, 6, 128
IMAGE = 100  # this and the later tokens are special, and none is one of the tests' words
_MOST_PARAMETERS = 20_000_000
_DEPTH = r"num_hidden_layers|num_layers|n_layers?|decoder_layers|encoder_layers|depth"
# The first pattern that matches a setting's whole name gives its value, if it has one by default.
_SMALL = {
    _DEPTH: LAYERS,
    r"vocab_size.*|unpadded_vocab_size": VOCABULARY,
    r"hidden_size|n_embd|d_model|embed_dim|out_hidden_size|word_embed_proj_dim|embedding_size|emb_dim": 64,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|ff_dim)(_mlp)?|mamba_d_ssm": 128,
    r"(swa_)?(num_attention_heads|n_heads?|num_heads)|(de|en)coder_attention_heads": 4,
    r"(swa_)?num_(global_)?key_value_heads|num_kv_heads|linear_num_key_heads": 2,
    r"linear_num_(value_)?heads|index_n_heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*_lora_rank|hidden_size_per_layer_input": 8,
    r"(.*_)?head_dim|mamba_d_head|kv_channels|query_pre_attn_scalar": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"(mamba_d_|ssm_)?state(_size)?": 8,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(moe_)?(num_(local_)?experts|n_routed_experts|zero_expert_num)": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"(mamba_)?chunk_size": 8,
    r"sliding_window(_size)?|attention_chunk_size|(attention_)?window_size|index_topk|keep_window_size": WINDOW,
    r"max_window_layers|full_attention_interval|sliding_window_pattern|attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r"num_nextn_predict_layers|num_mtp_layers": 0,
}
_QWEN_GRID = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_HALF_GRID = {"rope_parameters": _QWEN_GRID["rope_parameters"] | {"partial_rotary_factor": 1.0}}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_HYBRID = ["linear_attention", "full_attention"] * 2
# What the defaults leave out or get in the way of, by the type of the config that has the setting.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "glm4v_text": _QWEN_GRID,
    "glm4v_moe_text": _HALF_GRID,
    "glm_ocr_text": _QWEN_GRID,
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "qwen2_vl_text": _QWEN_GRID,
    "qwen2_5_vl_text": _QWEN_GRID,
    "qwen3_vl_text": _QWEN_GRID,
    "qwen3_vl_moe_text": _QWEN_GRID,
    "qwen3_5_text": _HALF_GRID,
    "qwen3_5_moe_text": _HALF_GRID,
}


def decoder_types():
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def _one_of_each_kind(by_layer):
    """In turns, and so that the last layer is of the kind that it was."""
    kinds = [kind for place, kind in enumerate(by_layer) if kind not in by_layer[:place]]
    few = (kinds * LAYERS)[:LAYERS]
    return few if len(kinds) > 2 or few[-1] == by_layer[-1] else few[::-1]


def _shrunk(config, windows, special_tokens):
    declared = config.to_dict()
    depths = [value for name, value in declared.items() if re.fullmatch(_DEPTH, name)]
    depths.append(getattr(config, "num_hidden_layers", None))
    settings = {}
    for name in inspect.signature(type(config)).parameters.keys() & declared.keys():
        value = declared[name]
        small = next((small for pattern, small in _SMALL.items() if re.fullmatch(pattern, name)), None)
        if name in config.sub_configs and value is not None:
            inner = getattr(config, name)
            own = _shrunk(inner, windows, special_tokens)
            settings[name] = type(inner)(**own)
        elif isinstance(value, list) and value and len(value) in depths:
            settings[name] = _one_of_each_kind(value) if small is None else [small] * LAYERS
        elif name.endswith(("token_id", "token_index")) and value is not None:
            kind = name.rsplit("_token", 1)[0]
            settings[name] = special_tokens.setdefault(kind, IMAGE + len(special_tokens))
        elif small is not None and type(value) is int and value > 0:
            settings[name] = small
        elif name in ("num_key_value_heads", "num_experts_per_tok", "n_group", "topk_group", "n_routed_experts"):
            settings[name] = small
    accepted = inspect.signature(type(config)).parameters
    extra = {"initializer_range": 0.1, "is_decoder": True, "pad_token_id": PAD}
    if windows:
        extra |= {"sliding_window": WINDOW, "use_sliding_window": True}
        if set(settings.get("layer_types", ())) == {"full_attention"} and "sliding_window" in accepted:
            extra["layer_types"] = ["sliding_attention", "full_attention"] * 2
    if "kv_lora_rank" in declared:
        extra |= _LATENT
    settings |= {name: value for name, value in extra.items() if name in accepted}
    return settings | copy.deepcopy(_SETTINGS.get(config.model_type, {}))


def shrunk_config(model_type, windows=False, defaults=None, **settings):
    """With `windows`, they are on wherever the config has the setting."""
    config = AutoConfig.for_model(model_type, **defaults or {})
    special_tokens = {"pad": PAD, "eos": EOS, "image": IMAGE}
    return type(config)(**_shrunk(config, windows, special_tokens) | settings)


def build(config, attn_implementation=None):
    takes_images = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto_class = AutoModelForImageTextToText if takes_images else AutoModelForCausalLM
    with torch.device("meta"):
        if auto_class.from_config(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise ValueError(f"{config.model_type} is still large")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation=attn_implementation, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():  # a gate or a projection that starts at 0 would hide its layer
            if not weight.any():
                weight.normal_(std=0.1)
    return model


def shrunk_model(model_type, attn_implementation=None, windows=False, **settings):
    return build(shrunk_config(model_type, windows, **settings), attn_implementation)
