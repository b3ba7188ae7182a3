"""Loads a folder that holds a PEFT adapter as a model: its base, with that adapter ready to be trained on."""

import json
import logging
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoProcessor, AutoTokenizer
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import ADAPTER_CONFIG_NAME, is_peft_available

from ..trainer.utils import create_model_from_path, model_accepts_images


logger = logging.getLogger(__name__)


def load_model(
    source: str, processing_class: Any, peft_config: Any, kwargs: dict[str, Any], architecture: Any = None
) -> tuple[Any, Any, Any]:
    """
    The model at `source`, and the processing class and PEFT configuration that then hold.

    Args:
        source (`str`):
            Name or folder of a model, or folder of an adapter.
        processing_class ([`~transformers.PreTrainedTokenizerBase`] or [`~transformers.ProcessorMixin`], *optional*):
            The user's own. Without one, an adapter brings the one that it was trained with.
        peft_config ([`~peft.PeftConfig`], *optional*):
            Configuration for a new adapter, which a saved one takes the place of.
        kwargs (`dict`):
            Arguments of the model's `from_pretrained`.
        architecture (`type`, *optional*):
            Auto class of the model, if it is not the one that its configuration names.
    """
    gives_scores = architecture is AutoModelForSequenceClassification
    if not _is_adapter(source):
        if Path(source, ADAPTER_CONFIG_NAME).is_file():
            logger.warning(
                f"{source} holds both a whole model and an adapter, so the adapter is put on that model. If they come "
                "from different runs, move one of them to a folder of its own."
            )
        return create_model_from_path(source, architecture, **kwargs), processing_class, peft_config

    if not is_peft_available():
        raise ImportError(f"{source} is an adapter, which needs PEFT. Install it with `pip install peft`.")
    if _settings(source).get("task_type") == "SEQ_CLS" and not gives_scores:
        raise ValueError(
            f"{source} is the adapter of a reward model, which cannot generate. To score completions with it, pass it "
            "as `reward_model_name_or_path`."
        )
    base, revision = base_of(source, kwargs.get("revision"))
    try:
        model = create_model_from_path(base, architecture, **kwargs | {"revision": revision})
    except OSError as error:
        raise OSError(
            f"{source} is an adapter for {base!r}, which cannot be loaded from {Path.cwd()}. If that model has moved, "
            f"correct `base_model_name_or_path` in {Path(source, ADAPTER_CONFIG_NAME)}."
        ) from error
    if processing_class is None:
        # A reward model's batches are padded by its collator.
        sides = {} if gives_scores else {"padding_side": "left", "truncation_side": "left"}
        takes_images = not gives_scores and model_accepts_images(model)
        processing_class = load_processing_class(source, takes_images, kwargs, **sides)
    if peft_config is not None:
        logger.warning(f"{source} is an adapter, so training continues it, with its own rank and target modules.")
    return _with_adapter(model, source, gives_scores), processing_class, None


def base_of(source: str, revision: str | None) -> tuple[str, str | None]:
    """The name and revision of the whole model that `source` is, or is an adapter for."""
    if not _is_adapter(source):
        return source, revision
    settings = _settings(source)
    if not settings.get("base_model_name_or_path"):
        raise ValueError(
            f"{source} is an adapter that names no base model. Set `base_model_name_or_path` in "
            f"{Path(source, ADAPTER_CONFIG_NAME)}."
        )
    return settings["base_model_name_or_path"], settings.get("revision") or revision


def load_processing_class(source: str, takes_images: bool, kwargs: dict[str, Any], **options: Any) -> Any:
    """The one saved at `source`, or else its base model's. `kwargs` are those of the model."""
    revision = kwargs.get("revision")
    if not Path(source, "tokenizer_config.json").is_file():
        source, revision = base_of(source, revision)
    return (AutoProcessor if takes_images else AutoTokenizer).from_pretrained(
        source, revision=revision, trust_remote_code=kwargs.get("trust_remote_code", False), **options
    )


def _is_adapter(source: str) -> bool:
    folder = Path(source)
    has_own_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / ADAPTER_CONFIG_NAME).is_file() and not has_own_weights


def _settings(folder: str) -> dict[str, Any]:
    file = Path(folder, ADAPTER_CONFIG_NAME)
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}). Use another checkpoint, or restore the file.") from None


def _with_adapter(model: Any, folder: str, gives_scores: bool) -> Any:
    import peft

    if not any(Path(folder).glob("adapter_model.*")):  # PEFT would look for them on the Hub
        raise FileNotFoundError(f"{folder} lacks the adapter's weights. Use a checkpoint whose saving has finished.")
    config, weights = peft.PeftConfig.from_pretrained(folder), peft.load_peft_weights(folder, device="cpu")
    _fit_vocabulary(model, weights)
    # ZeRO-3 gathers its small parameters into one buffer, so the adapter must have the precision of its base.
    upcasts = not is_deepspeed_zero3_enabled() or vars(model).get("is_quantized", False)
    options: dict[str, Any] = {"autocast_adapter_dtype": upcasts}
    if not (gives_scores and config.task_type == "CAUSAL_LM"):
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True, **options)
    # A language model's adapter has no head for scores, so it gets a new one, as a whole language model does.
    config.task_type, config.inference_mode = "SEQ_CLS", False
    model = peft.get_peft_model(model, config, **options)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model) | weights)
    return model


def _fit_vocabulary(model: Any, weights: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens is saved with embeddings of the new size."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    for inner in ("", "base_layer.", "token_adapter.base_layer."):
        saved = weights.get(f"base_model.model.{name}.{inner}weight")
        if saved is not None and len(saved) != embeddings.num_embeddings:
            model.resize_token_embeddings(len(saved), mean_resizing=False)
            return
