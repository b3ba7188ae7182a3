"""Test modules name this in `pytest_plugins`. It is no `conftest.py`, because upstream's tests have their own."""

import pytest

from .tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(params=["grpo", "rloo"])
def kind(request):
    return request.param
