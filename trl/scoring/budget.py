"""How many tokens a pass may hold."""

from typing import Any


def check_token_budget(args: Any) -> None:
    budget = args.token_budget
    if budget is not None and (type(budget) is not int or budget < 1):
        raise ValueError(
            f"`token_budget` is {budget!r}. Use a whole number of tokens from 1 up, or leave it unset to follow the "
            "batch size."
        )


def carry_cost(args: Any, config: Any) -> float:
    """
    The memory of a carried token, as a share of a computed one's.

    It has its keys, its values and their gradients in each layer, which is much only beside checkpointed layers.
    """
    declared = config.get_text_config().to_dict()
    heads = declared.get("num_attention_heads") or 1
    return (declared.get("num_key_value_heads") or heads) / heads * (1.5 if args.gradient_checkpointing else 0.25)
