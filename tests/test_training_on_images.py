"""A step on images from a dataset, through a real processor."""

import random

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import Idefics3ImageProcessorPil, Idefics3Processor

from .by_hand import policy_gradient
from .image_families import vision_model
from .scripted_training import Record, make_trainer
from .tiny_models import relative_error, tiny_tokenizer


TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
)


def processor():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>", "<fake_token_around_image>", "<global-img>"]})
    images = Idefics3ImageProcessorPil(size={"longest_edge": 8}, max_image_size={"longest_edge": 8})
    return Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8))


@pytest.mark.parametrize(("kind", "batch"), [("grpo", 1), ("rloo", 8)])
def test_equal_tokens_with_other_images_train_as_each_row_alone_and_an_image_is_processed_once(kind, batch):
    model, process, record, rng = vision_model("idefics3"), processor(), Record(), random.Random(0)
    model.config.image_token_id = model.model.image_token_id = process.image_token_id
    model.lm_head.register_forward_hook(  # a sampled placeholder would have no image
        lambda head, inputs, logits: (
            logits.index_fill(-1, torch.tensor(process.image_token_id).to(logits.device), -1e4)
            if not torch.is_grad_enabled()
            else logits
        )
    )
    dataset = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": "5 6 7"}], "image": picture(n)} for n in (0, 1)]
    )
    rows, processed, encoded = [], [], []

    def reward(prompts, completion_ids, **kwargs):
        rewards = [rng.random() for _ in prompts]
        rows.extend(zip(prompts, completion_ids, rewards, strict=True))
        return rewards

    extras = {"reward_funcs": reward, "train_dataset": dataset, "processing_class": process, "callbacks": [record]}
    settings = {"max_steps": 1, "beta": 0.0, "max_grad_norm": 0.0, "learning_rate": 0.0, "max_completion_length": 4}
    settings |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 // batch}
    trainer = make_trainer(kind, model, script=None, trainer_kwargs=extras, **settings)
    trainer.get_train_dataloader()  # which checks the prompts
    preprocess = process.image_processor.preprocess
    process.image_processor.preprocess = lambda images, **kw: processed.append(len(images)) or preprocess(images, **kw)
    with model.model.connector.register_forward_pre_hook(lambda _, args: encoded.append(len(args[0]))):
        trainer.train()
    # For its tokens and for the rollout. In the update, a prompt that spans passes is run twice.
    in_update = 4 if batch == 1 else 2
    assert (sum(processed), sum(encoded)) == (2 + 2 + in_update, 2 + in_update)

    inputs = [
        process.apply_chat_template(prompt, tokenize=True, return_dict=True, return_tensors="pt")
        for prompt, *_ in rows
    ]
    with_tokens = [(own["input_ids"][0].tolist(), *row[1:]) for own, row in zip(inputs, rows, strict=True)]
    pixels = [{"pixel_values": own["pixel_values"].to(model.device)} for own in inputs]
    assert relative_error(record.gradients[0], policy_gradient(kind, model, with_tokens, inputs=pixels)) < 1e-4
