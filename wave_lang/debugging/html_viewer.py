"""Shows what `debug_log` gathered as one HTML file, which needs no network."""

import json
import os
from collections.abc import Mapping
from importlib import resources
from typing import Any

import torch

from wave_lang._files import replacing

__all__ = ["html_viewer"]


def html_viewer(
    debug_logs: Mapping[str, Mapping[str, Any]], path: str | os.PathLike[str] = "debug-view.html"
) -> None:
    """Pass it to `debug_log` as the `handler`, or call it with a call's `debug_logs`."""
    logs = [_described(label, log) for label, log in debug_logs.items()]
    # With no < in it, no label can end the element that holds the data.
    data = json.dumps(logs).replace("<", "\\u003c")
    page = resources.files(__package__).joinpath("viewer.html").read_text(encoding="utf-8")
    with replacing(path) as draft:
        draft.write_text(page.replace("LOGS_GO_HERE", data), encoding="utf-8")
    print(f"The logs are in {os.fspath(path)}")


def _described(label: str, log: Mapping[str, Any]) -> dict[str, object]:
    """Values are text, which keeps NaN and the integers that JavaScript's numbers cannot hold."""
    tensor = log["value"].detach().cpu()
    float_type = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    wide = tensor.to(float_type if tensor.is_floating_point() else torch.int64)
    return {
        "label": str(label),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "dims": [str(dim) for dim in log["symbolic_shape"]],
        "steps": len(log["iteration_dimensions"]),
        "shape": list(tensor.shape),
        "values": " ".join(map(str, wide.flatten().numpy())),
    }
