"""The backend `iree_turbine`: each forward and backward graph is exported and run whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._codegen.targets import target_for_device
from wave_lang._pytorch import pytree
from wave_lang._runtime import model
from wave_lang._turbine.exporter import export


def _compiler(graph: torch.fx.GraphModule, example_inputs: Sequence[object]) -> object:
    """A graph is compiled when it is called, for the sizes that it then has."""
    models: dict[tuple[object, ...], Callable[..., object]] = {}

    def load(examples: Sequence[object], device: torch.device) -> Callable[..., object]:
        target, exported = target_for_device(device).name, export(graph, args=examples)
        vmfb = exported.compile(None, target=target, verify=device.type == "cpu")
        return model.load(vmfb.map_memory())

    def run(*args: object) -> object:
        device = next((x.device for x in args if isinstance(x, Tensor)), torch.device("cpu"))
        given = pytree.tree_map_only(Tensor, lambda x: x.detach().cpu(), args)
        key = (
            device,
            *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in given),
        )
        if key not in models:
            # In a thread of its own, as this one has the dispatcher set up for a compiled call.
            with ThreadPoolExecutor(1) as pool:
                models[key] = pool.submit(copy_context().run, load, given, device).result()
        return pytree.tree_map_only(Tensor, lambda x: x.to(device), models[key](*given))

    return _pytorch.make_boxed_func(run)


def backend(graph: torch.fx.GraphModule, examples: Sequence[object], **settings: object) -> object:
    return _pytorch.aot_autograd(fw_compiler=_compiler)(graph, examples, **settings)
