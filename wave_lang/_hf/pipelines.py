"""Tells transformers' pipelines of our classes, or they would log that each is not supported."""

from __future__ import annotations

import functools

from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto


@functools.cache
def _key_for(name: str) -> type:
    return type(f"{name}Config", (PreTrainedConfig,), {})


def announce(model_class: type) -> None:
    """Under a configuration that no model has, so that no `AutoModel` ever chooses it."""
    key = _key_for(model_class.__name__)
    for name, mapping in vars(modeling_auto).items():
        if name.startswith("MODEL_FOR_") and name.endswith("_MAPPING"):
            mapping.register(key, model_class)
