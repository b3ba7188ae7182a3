"""A model of realistic size with random weights, for a machine that reaches no hub."""

from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast


TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def save_random_model(folder: Path, texts: Iterable[str], layers: int) -> None:
    """With 16 layers it has 1.2 billion parameters. It all but never ends a completion before the limit."""
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer, pairs.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pairs.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=["<end>", "<start>"], initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)

    sizes = {"vocab_size": 128_000, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    config = LlamaConfig.from_dict(sizes | {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
