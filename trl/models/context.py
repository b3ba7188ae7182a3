"""How many tokens a model takes."""

from typing import Any

from torch import nn


def context_length(model: Any, vllm_length: int | None = None) -> int | None:
    """The most tokens that a model takes, or `None` if it declares no limit."""
    config = model.config.get_text_config()
    declared = config.to_dict()
    # Configs differ, and some know the length by an alias.
    length = getattr(config, "max_position_embeddings", declared.get("max_seq_len"))
    rope = declared.get("rope_parameters") or declared.get("rope_scaling") or {}
    # Scaled RoPE is often switched on without raising the declared length.
    if length and rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        length = max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    for name, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding) and name.endswith("position_embeddings")
        if is_table and module.padding_idx is not None and module.num_embeddings == length:
            length -= module.padding_idx + 1  # RoBERTa's positions start after its padding's
    return min((limit for limit in (length, vllm_length) if limit and limit > 0), default=None)
