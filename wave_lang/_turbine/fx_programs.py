"""Several programs that share their weights, and become the entry points of one module."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from wave_lang import _pytorch
from wave_lang._export.capture import pt2
from wave_lang._export.decompose.table import current_aot_decompositions
from wave_lang._files import replacing
from wave_lang._runtime.parameters.traits import (
    DeviceAffinity,
    DeviceTensorTrait,
    ExternalTensorTrait,
)
from wave_lang._tensors import identity_of
from wave_lang._turbine.compiled_module import ExportTargetDef
from wave_lang.errors import LoadError, OptionError

_FORMAT_VERSION = 1
_TRAITS: dict[str, type[ExternalTensorTrait | DeviceTensorTrait]] = {
    "external": ExternalTensorTrait,
    "device": DeviceTensorTrait,
}


def _tables(program: ExportedProgram) -> dict[str, dict[str, Any]]:
    return {"state_dict": program.state_dict, "constants": program.constants}


def _empty_like(tensor: Tensor) -> Tensor:
    empty = torch.empty(0)
    return torch.nn.Parameter(empty) if isinstance(tensor, torch.nn.Parameter) else empty


class FxPrograms:
    def __init__(self) -> None:
        self.programs: dict[str, ExportTargetDef] = {}

    def save(self, path: str | os.PathLike[str]) -> int:
        """Write an index, and a `.pt2` file beside it for each program.

        Returns the number of tensors that are stored with an earlier program and not again.
        """
        path, seen, shared, traits = Path(path), dict[object, list[str]](), [], []
        files = {name: f"{path.stem}_{name}.pt2" for name in self.programs}
        # No file takes the place of an old one until all are written, and the index does last.
        with contextlib.ExitStack() as drafts:
            index = drafts.enter_context(replacing(path))
            for name, member in self.programs.items():
                program = _pytorch.with_own_tables(member.target)
                for kind, table in _tables(program).items():
                    for key, tensor in table.items():
                        if not isinstance(tensor, Tensor):
                            continue
                        place = [name, kind, key]
                        first = seen.setdefault(identity_of(tensor), place)
                        if first[0] != name:
                            shared.append([place, first])
                            table[key] = _empty_like(tensor)
                        else:
                            found = ((label, trait.get(tensor)) for label, trait in _TRAITS.items())
                            traits += [[place, label, astuple(x)] for label, x in found if x]
                draft = drafts.enter_context(replacing(path.with_name(files[name])))
                with draft.open("wb") as file:
                    torch.export.save(program, file)
            devices = {
                name: [[position, *astuple(x)] for position, x in (member.arg_device or {}).items()]
                for name, member in self.programs.items()
            }
            fields = {"format": _FORMAT_VERSION, "load_order": list(files), "program_files": files}
            index.write_text(
                json.dumps(fields | {"shared": shared, "traits": traits, "devices": devices})
            )
        return len(shared)

    @staticmethod
    def load(path: str | os.PathLike[str], *, weights_only: bool = True) -> FxPrograms:
        """Pickled objects other than tensors are refused, unless `weights_only` is False."""
        found, data = FxPrograms(), Path(path).read_bytes()
        try:
            index = json.loads(data)
            if index.get("format", 1) > _FORMAT_VERSION:
                raise LoadError(
                    f"{path} has format {index['format']}, which is newer than this release",
                    "upgrade wave-lang-portable",
                )
            for name in index["load_order"]:
                with Path(path).with_name(index["program_files"][name]).open("rb") as file:
                    program = pt2.load(file) if weights_only else torch.export.load(file)
                devices = {
                    i: DeviceAffinity(*x) for i, *x in index.get("devices", {}).get(name, ())
                }
                found.programs[name] = ExportTargetDef(program, arg_device=devices or None)
            tables = {name: _tables(member.target) for name, member in found.programs.items()}
            for (name, kind, key), (other, other_kind, other_key) in index.get("shared", ()):
                tables[name][kind][key] = tables[other][other_kind][other_key]
            for (name, kind, key), label, fields in index.get("traits", ()):
                _TRAITS[label](*fields).set(tables[name][kind][key])
        except (LoadError, OSError, _pytorch.MissingName):
            raise
        except pt2.PickledObjects as error:
            raise LoadError(
                f"a program that {path} lists is refused: {error}",
                "if you would run the file as a program, pass weights_only=False",
            ) from None
        except Exception as error:
            raise LoadError(
                f"{path}, or a program that it lists, is truncated or damaged: {error}",
                "save the programs again",
            ) from None
        return found


class FxProgramsBuilder(FxPrograms):
    def __init__(self, root_module: torch.nn.Module) -> None:
        if not isinstance(root_module, torch.nn.Module):
            raise OptionError(
                f"root_module is of type {type(root_module).__name__}", "give an nn.Module"
            )
        super().__init__()
        self.root_module = root_module

    def export_program(
        self,
        f: Callable[..., object] | None = None,
        *,
        args: Sequence[object] | None = None,
        kwargs: Mapping[str, object] | None = None,
        dynamic_shapes: object = None,
        strict: bool = False,
        name: str | None = None,
        arg_device: Mapping[int, DeviceAffinity] | None = None,
    ) -> Any:
        """Capture `f(root_module, ...)`, and return its program. It also serves as a decorator."""
        from wave_lang._export.capture.trace import capture
        from wave_lang._export.failures import explained
        from wave_lang._export.functional.program import decomposed

        def add(function: Callable[..., object]) -> ExportedProgram:
            key = name or function.__name__
            if key in self.programs:
                raise OptionError(f"there is a program named '{key}' already", "pass another name=")
            entry = entry_module(self.root_module, function)
            program = capture(entry, args, kwargs, dynamic_shapes, strict, may_be_saved=True)
            with explained("the model cannot be exported"):
                program = decomposed(program, current_aot_decompositions())
            self.programs[key] = ExportTargetDef(program, arg_device=arg_device)
            return program

        return add if f is None else add(f)


def entry_module(root: torch.nn.Module, function: Callable[..., object]) -> torch.nn.Module:
    """A module that holds the root, and whose `forward` has the function's parameters."""

    def forward(self: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        return function(self.root, *args, **kwargs)

    forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    entry: torch.nn.Module = type("Entry", (torch.nn.Module,), {"forward": forward})()
    entry.root = root
    return entry
