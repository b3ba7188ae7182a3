"""The benchmark's models: small public ones, or ones with random weights, for a machine that reaches no hub."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast


PUBLIC = {"text": "HuggingFaceTB/SmolLM2-135M-Instruct", "images": "HuggingFaceTB/SmolVLM-256M-Instruct"}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|im_end|>", "<|im_start|>", "<pad>", "<image>", "<fake_token_around_image>", "<global-img>"]


def _decoder(vocabulary: int, width: int, inner: int, layers: int, heads: int, key_heads: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 8192}
    return sizes | {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 2}


def _hybrid(decoder: dict[str, Any], heads: int) -> dict[str, Any]:
    return decoder | {"linear_num_key_heads": heads, "linear_num_value_heads": heads}


def _vision(width: int, layers: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": 4, "image_size": 512, "patch_size": 16}


_TINY = _decoder(4096, 64, 128, 4, 4, 2)
# The large ones have the shapes of Llama 3.2 1B and Qwen3.5 0.8B.
_TEXT = {"tiny": _TINY, "large": _decoder(128_000, 2048, 8192, 16, 32, 8)}
_HYBRID = {
    "tiny": _hybrid(_TINY, 1),
    "small": _hybrid(_decoder(32_000, 512, 1792, 16, 4, 1), 8),
    "large": _hybrid(_decoder(248_320, 1024, 3584, 24, 8, 2), 16),
}
_VISION = {"tiny": _vision(32, 1), "large": _vision(768, 12)}


def _config(kind: str, size: str) -> Any:
    if kind == "hybrid":
        return AutoConfig.for_model("qwen3_5_text", **_HYBRID[size])
    if kind != "images":
        return AutoConfig.for_model("llama", **_TEXT["tiny" if kind == "tiny" else size])
    parts = {"text_config": _TEXT[size] | {"model_type": "llama"}, "vision_config": _VISION[size]}
    return AutoConfig.for_model("idefics3", **parts, scale_factor=4, image_token_id=3, pad_token_id=2)


def _tokenizer(texts: Iterable[str], most_words: int) -> Any:
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer, pairs.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings: Any = {"special_tokens": _SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    pairs.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=most_words, show_progress=False, **settings))
    return PreTrainedTokenizerFast(
        tokenizer_object=pairs, eos_token=_SPECIAL[0], pad_token="<pad>", chat_template=TEMPLATE
    )


def prepare_model(kind: str, size: str, folder: Path, texts: Iterable[str]) -> str:
    """Its name or path. A random model all but never ends a completion before the limit."""
    if size == "small" and kind in PUBLIC:
        return PUBLIC[kind]
    config = _config(kind, size)
    processor = _tokenizer(texts, min(config.get_text_config().vocab_size, 32_000) - 16)
    auto_class: Any = AutoModelForImageTextToText if kind == "images" else AutoModelForCausalLM
    if kind == "images":
        from transformers import Idefics3ImageProcessorPil, Idefics3Processor

        images = Idefics3ImageProcessorPil(size={"longest_edge": 512}, max_image_size={"longest_edge": 512})
        processor = Idefics3Processor(images, processor, image_seq_len=64, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        auto_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
