"""How many tokens a pass may hold."""

from dataclasses import dataclass
from typing import Any

from accelerate import DistributedType

from ..prefix.mixers.recurrent import CHUNK, FEWEST_TOKENS
from ..prefix.model import PrefixModel


def check_token_budget(args: Any) -> None:
    budget = args.token_budget
    if budget is not None and (type(budget) is not int or budget < 1):
        raise ValueError(
            f"`token_budget` is {budget!r}. Use a whole number of tokens from 1 up, or leave it unset to follow the "
            "batch size."
        )


@dataclass(frozen=True)
class Costs:
    """What a model's passes must mind besides the count of their tokens."""

    carried_token: float  # its memory, as a share of a computed one's
    shortest_branch: int = 0  # the tokens that a branch takes the memory of, however short it is
    shortest_carried: int = 1
    carries_images: bool = True

    @classmethod
    def of(cls, model: PrefixModel, args: Any) -> "Costs":
        declared = model.config.to_dict()
        heads = declared.get("num_attention_heads") or 1
        # Keys, values and their gradients in each layer are much only beside checkpointed layers.
        share = (declared.get("num_key_value_heads") or heads) / heads * (1.5 if args.gradient_checkpointing else 0.25)
        # These engines need the vision tower to run in every pass on every process, or in none.
        in_step = args.distributed_state.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP)
        shortest = (CHUNK, FEWEST_TOKENS) if model.recurrent_layers else (0, 1)
        return cls(share, *shortest, carries_images=not in_step)
