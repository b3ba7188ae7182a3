"""A tool, an environment and a model that calls them, for commands that name these by import path."""

import json
from importlib.resources import files
from pathlib import Path

from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from .tiny_models import tiny_model


TEMPLATE = str(files("trl").joinpath("chat_templates/qwen3.jinja"))
PROMPT = [{"role": "user", "content": "Go."}]
RESULTS = []  # of each call of a tool


def double(number: int) -> int:
    """
    Doubles a number.

    Args:
        number: The number.
    """
    RESULTS.append(2 * number)
    return 2 * number


class Counter:
    def reset(self, **kwargs):
        self.count = 100
        return " Count."

    def add(self, number: int) -> int:
        """
        Adds to the count.

        Args:
            number: How much.
        """
        self.count += number
        RESULTS.append(self.count)
        return self.count

    def get_reward(self):
        return float(self.count)


ENVIRONMENTS = {"counting": Counter}


def tool_result(completions, **kwargs):
    return [float(message["content"]) for turns in completions for message in turns if message["role"] == "tool"]


def save_agent(folder):
    """Its own template shows no tools."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder)
    return str(folder)


def setup(folder):
    """What a trainer needs besides the saved agent."""
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=Path(TEMPLATE).read_text(), padding_side="left")
    return {
        "tools": [double],
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_dict({"prompt": [PROMPT] * 2}),
    }


def calls_the_tool_it_is_shown(trainer, prompt_ids, *args, **kwargs):
    """Stands in for a turn of generation."""
    replies = []
    for text in trainer.processing_class.batch_decode(prompt_ids):
        call = json.dumps({"name": "double" if "Doubles a number" in text else "add", "arguments": {"number": 21}})
        replies.append("Done." if "<tool_response>" in text else f"<tool_call>\n{call}\n</tool_call>")
    return trainer.processing_class([f"{reply}<|im_end|>" for reply in replies])["input_ids"], None, None
