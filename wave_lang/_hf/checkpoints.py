"""Loads a model to compute in f32, while its matrices stay as narrow as its checkpoint has them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.export import ExportedProgram
from transformers.initialization import no_init_weights

from wave_lang._export.decompose.legalise import fake_mode_of
from wave_lang._tensors import identity_of
from wave_lang.errors import LoadError

_HUB_OPTIONS = {
    "cache_dir",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
}
_NARROW = (torch.bfloat16, torch.float16)


class Loaded(NamedTuple):
    model: Any
    narrow: Mapping[object, Tensor] = {}
    """By the identity of a parameter, what the export takes in its place."""


def class_named_by(config: Any) -> Any:
    """None if transformers has no such class."""
    return getattr(transformers, (config.architectures or [""])[0], None)


def load_pretrained(name: str, auto_class: Any = None, **options: Any) -> Any:
    """By default in f32, with the class that its configuration names, and so its task's head."""
    try:
        if auto_class is None:
            hub = {key: options[key] for key in options.keys() & _HUB_OPTIONS}
            config = transformers.AutoConfig.from_pretrained(name, **hub)
            auto_class = class_named_by(config) or transformers.AutoModel
        model = auto_class.from_pretrained(name, **{"dtype": torch.float32, **options})
    except (OSError, ValueError) as error:
        raise LoadError(
            f"the model {name} cannot be loaded: {str(error).splitlines()[0][:300]}",
            "give the name or the folder of a Hugging Face model of this kind",
        ) from None
    return model.eval()


def without_loss(model: Any) -> Loaded:
    """Of a model in f32. A matrix is narrowed only if that changes no bit of it."""
    narrow = {}
    for x in (x.detach() for x in model.parameters() if x.ndim == 2 and x.dtype == torch.float32):
        for dtype in _NARROW:
            if x[:1].to(dtype).float().equal(x[:1]) and (own := x.to(dtype)).float().equal(x):
                narrow[identity_of(x)] = own
                break
    return Loaded(model, narrow)


def without_widening(model: Any) -> Loaded:
    """Of a model in its checkpoint's dtype. Its twin in f32 has zeros that take no memory."""
    if model.dtype not in _NARROW:
        return Loaded(model.float())
    with no_init_weights():
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    twin.generation_config = getattr(model, "generation_config", None)
    narrow, made = dict[object, Tensor](), dict[object, torch.nn.Parameter]()
    for name, x in model.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        own = x.detach().float() if x.is_floating_point() and x.ndim != 2 else x.detach()
        if isinstance(x, torch.nn.Parameter):
            if x.ndim == 2 and x.dtype in _NARROW:
                own = torch.from_numpy(np.zeros(x.shape, np.float32))
            own = made.setdefault(identity_of(x), torch.nn.Parameter(own, requires_grad=False))
            narrow |= {identity_of(own): x.detach()} if x.ndim == 2 and x.dtype in _NARROW else {}
        elif own.is_floating_point():
            own = own.float()
        setattr(twin.get_submodule(path), attribute, own)
    return Loaded(twin.eval(), narrow)


def use_narrow(program: ExportedProgram, narrow: Mapping[object, Tensor]) -> None:
    """In place. Its graph then widens those weights, which the kernels do as they read them."""
    graph, names = program.graph, program.graph_signature.inputs_to_parameters
    widened: dict[object, torch.fx.Node] = {}
    work = next(node for node in graph.nodes if node.op != "placeholder")
    with fake_mode_of(program.graph_module), graph.inserting_before(work):
        for node in (x for x in graph.find_nodes(op="placeholder") if x.name in names):
            key, readers = identity_of(program.state_dict[names[node.name]]), list(node.users)
            if key not in narrow:
                continue
            if key not in widened:
                widen = torch.ops.aten._to_copy.default
                widened[key] = graph.call_function(widen, (node,), {"dtype": torch.float32})
                widened[key].meta["val"] = node.meta["val"]
            for reader in readers:
                reader.replace_input_with(node, widened[key])
            node.meta["val"] = torch.empty(node.meta["val"].shape, dtype=narrow[key].dtype)
    for name, x in program.state_dict.items():
        if (own := narrow.get(identity_of(x))) is not None:
            program.state_dict[name] = torch.nn.Parameter(own, requires_grad=False)
    program.graph_module.recompile()
