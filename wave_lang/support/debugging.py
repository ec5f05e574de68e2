"""Where an eager `trace_tensor` puts its tensor."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch

from wave_lang._files import replacing

__all__ = ["flags", "trace_tensor_callback", "trace_tensor_to_npy"]


@dataclass
class _Flags:
    runtime_trace_dir: str | None = None


flags = _Flags()


def trace_tensor_to_npy(key: str, tensor: torch.Tensor) -> None:
    """To `<key>.npy` in `flags.runtime_trace_dir`, if that is set."""
    if flags.runtime_trace_dir is not None:
        data = tensor.detach().cpu()
        data = (
            data.float()
            if data.is_floating_point() and data.dtype != torch.half and data.itemsize < 4
            else data
        )
        path = Path(flags.runtime_trace_dir, f"{quote(key, safe=' ')}.npy")
        with replacing(path) as draft, draft.open("wb") as file:
            np.save(file, data.numpy())


trace_tensor_callback = trace_tensor_to_npy
