"""Gives a model another chat template, and leaves its vocabulary as it is."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ..chat_template_utils import add_response_schema
from .saved_adapters import base_of, load_processing_class


_ENDINGS = (".jinja", ".j2")


def with_chat_template(source: str, template_path: str | None, kwargs: dict[str, Any]) -> Any:
    """
    The processing class of the model at `source` with the given template, or `None` without one.

    Args:
        source (`str`):
            Name or folder of a model, or folder of an adapter.
        template_path (`str`, *optional*):
            A Jinja file, or the name or folder of a tokenizer.
        kwargs (`dict`):
            Arguments of the model's `from_pretrained`.
    """
    if template_path is None:
        return None
    is_file = Path(template_path).is_file()
    if template_path.endswith(_ENDINGS) and not is_file:
        raise FileNotFoundError(f"`chat_template_path` is {template_path}, but there is no such file in {Path.cwd()}.")
    base, revision = base_of(source, kwargs.get("revision"))
    trust = kwargs.get("trust_remote_code", False)
    takes_images = (
        "vision_config" in AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=trust).sub_configs
    )
    processing_class = load_processing_class(source, takes_images, kwargs, padding_side="left", truncation_side="left")
    tokenizer = processing_class.tokenizer if takes_images else processing_class

    if is_file:
        template, parser = Path(template_path).read_text(encoding="utf-8"), None
    else:
        template, parser = _of_tokenizer(template_path, tokenizer, trust)
    processing_class.chat_template = tokenizer.chat_template = template
    if parser is not None:
        tokenizer.response_template = parser
    elif vars(tokenizer).get("response_template") is not None:
        with suppress(ValueError):  # an unknown template may be an edit of the model's own, which this still parses
            add_response_schema(processing_class)
    return processing_class


def _of_tokenizer(name: str, tokenizer: Any, trust_remote_code: bool) -> tuple[str, Any]:
    """Its chat template, and its template for parsing responses if it has one."""
    other = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if other.chat_template is None:
        raise ValueError(f"`chat_template_path` is {name}, which has no chat template. Name a chat model or a file.")
    template, vocabulary = other.get_chat_template(), tokenizer.get_vocab()
    special = [token.content for token in other.added_tokens_decoder.values() if token.special]
    if missing := [token for token in special if token in template and token not in vocabulary]:
        raise ValueError(
            f"The chat template of {name} uses the special tokens {missing}, which the model lacks, and rewards alone "
            "cannot teach it new ones. First train it with `trl sft` and this `chat_template_path`."
        )
    return template, vars(other).get("response_template")
