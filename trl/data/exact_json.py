"""A column type for values that share no Arrow type."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any

from datasets import Json
from datasets.features.features import register_feature


@dataclass
class ExactJson(Json):
    """`Json` itself takes the text "007" for the number 7, and gives 0.3 back as 0.30000000000000004."""

    _type: str = field(default="ExactJson", init=False, repr=False)

    def encode_example(self, example_data: Any) -> str | None:
        return None if example_data is None else json.dumps(example_data)

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


# A cache names its columns' types. The warning, that registering is experimental, is nothing a user can act on.
with warnings.catch_warnings(action="ignore", category=UserWarning):
    register_feature(ExactJson, "ExactJson")
