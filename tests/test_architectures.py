"""One model for each kind of layer, as `make sweep` runs them all."""

import re
from pathlib import Path

import pytest

from trl.prefix.architectures import GROUPED_ROLLOUTS, SHARED_PREFIXES

from .architectures import faults


@pytest.mark.parametrize(
    "model_type", ["qwen3", "qwen3_5", "lfm2", "nemotron_h", "falcon_h1", "gemma4", "deepseek_v3", "idefics3"]
)
def test_a_listed_architecture_passes_the_sweep(model_type):
    assert faults(model_type) == (None, None)
    assert model_type in SHARED_PREFIXES & GROUPED_ROLLOUTS


@pytest.mark.parametrize("model_type", ["llama4_text", "bloom"], ids=["chunked attention", "ALiBi"])
def test_the_sweep_finds_what_a_tree_would_get_wrong(model_type):
    assert faults(model_type)[0] not in (None, "it could not be shrunk, so it is untested")
    assert model_type not in SHARED_PREFIXES


def test_the_docs_list_what_the_trainers_serve():
    (page,) = (Path(__file__).parents[1] / "docs").rglob("architectures.md")
    listed = [set(re.findall(r"`(.*?)`", row)) for row in re.findall(r"\| \*\*on\*\* \|(.*)", page.read_text())]
    assert listed == [SHARED_PREFIXES, GROUPED_ROLLOUTS]
