"""What all the models have: `from_pretrained`, `save_pretrained`, and transformers' base class."""

from __future__ import annotations

import copy
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, ClassVar, Self, TypeAlias

import torch
import transformers
from torch.export import ExportedProgram

from wave_lang import _progress
from wave_lang._export.options import ModuleBuilderOptions
from wave_lang._files import replacing, scratch_folder
from wave_lang._hf import checkpoints
from wave_lang._hf.folder import INDEX, PROGRAM, Description, description_in
from wave_lang._hf.pipelines import announce
from wave_lang._runtime.model import load
from wave_lang._turbine.exporter import one_thread_if_forked
from wave_lang.errors import ArgumentError, LoadError, OptionError

Source: TypeAlias = str | os.PathLike[str] | transformers.PreTrainedModel


class CompiledModel(transformers.PreTrainedModel):
    """It has no parameters, and runs on the CPU in f32."""

    auto_class: ClassVar[Any] = None
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(
        self, config: Any, description: Description, path: Path, threads: int | None
    ) -> None:
        config = copy.deepcopy(config)
        config._attn_implementation = config._experts_implementation = "eager"
        super().__init__(config)
        self._description, self._compiled = description, load(path, threads=threads)
        self._file: IO[bytes] = path.open("rb")
        """It stays as it is, even once its name has gone."""
        self.eval()
        announce(type(self))

    def __del__(self) -> None:
        if file := vars(self).get("_file"):
            file.close()

    @property
    def weight_format(self) -> str | None:
        return self._description.weight_format

    @classmethod
    def _capture(cls, model: Any, description: Description) -> Mapping[str, ExportedProgram]:
        """It completes the description."""
        raise NotImplementedError

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: Source,
        *,
        weight_format: str | None = None,
        threads: int | None = None,
        target_cpu: str | list[str] | None = None,
        verify: bool = True,
        **options: Any,
    ) -> Self:
        """Compiles a model of transformers', or opens a folder that `save_pretrained` wrote.

        The other `options` go to transformers' own `from_pretrained`.
        """
        settings = ModuleBuilderOptions(weight_format=weight_format)
        for name in options.keys() & {"dtype", "torch_dtype", "device_map"}:
            raise OptionError(
                f"{name} is given", 'leave it out; weight_format="bf16" narrows weights'
            )
        if isinstance(name_or_folder, torch.nn.Module):
            loaded = checkpoints.without_loss(_ready(name_or_folder, options))
        elif description := description_in(folder := Path(name_or_folder)):
            _require_same(
                cls, folder, description, weight_format, options | {"target_cpu": target_cpu}
            )
            return cls._opened(folder, description, threads)
        else:
            with _progress.step(f"Loading {name_or_folder}"):
                options["dtype"] = "auto" if weight_format else torch.float32
                model = checkpoints.load_pretrained(
                    os.fspath(name_or_folder), cls.auto_class, **options
                )
                loaded = (
                    checkpoints.without_widening if weight_format else checkpoints.without_loss
                )(model)
        from wave_lang._export.compile.target import choose
        from wave_lang._export.pipeline import EntryPoint, export_programs

        description, model = Description(cls.__name__, weight_format), loaded.model
        target, programs = choose(None, None, target_cpu), cls._capture(model, description)
        for program in programs.values():
            checkpoints.use_narrow(program, loaded.narrow)
        entries = {name: EntryPoint(program) for name, program in programs.items()}
        with scratch_folder() as folder, one_thread_if_forked():
            exported = export_programs("module", entries, settings, borrows_weights=True)
            exported.compile(target, folder / PROGRAM, verify)
            del exported
            found = cls(model.config, description, folder / PROGRAM, threads)
        if found.can_generate():
            found.generation_config = copy.deepcopy(model.generation_config)
        return found

    @classmethod
    def _opened(cls, folder: Path, description: Description, threads: int | None) -> Self:
        try:
            config = transformers.AutoConfig.from_pretrained(folder)
            found = cls(config, description, folder / PROGRAM, threads)
            if found.can_generate():
                found.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise LoadError(f"{folder} is incomplete: {error}", "save the model again") from None
        return found

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """No file takes the place of an old one until all are written."""
        folder = Path(save_directory)
        if folder.is_file():
            raise OptionError(f"{folder} is a file", "give a folder")
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_folder() as drafts, ExitStack() as stack:
            self._description.write(drafts)
            self.config.save_pretrained(drafts)
            if self.can_generate():
                self.generation_config.to_json_file(drafts / "generation_config.json")
            for path in sorted(drafts.iterdir(), key=lambda x: x.name != INDEX):
                stack.enter_context(replacing(folder / path.name)).write_bytes(path.read_bytes())
            shutil.copyfile(
                f"/proc/self/fd/{self._file.fileno()}",
                stack.enter_context(replacing(folder / PROGRAM)),
            )

    def to(self, *args: Any, **kwargs: Any) -> Self:
        moved = torch.empty(0).to(*args, **kwargs)
        if (moved.device, moved.dtype) != (self.device, self.dtype):
            raise OptionError(
                f"a compiled model cannot move to {moved.device}, or to {moved.dtype}",
                "leave it on the CPU, and give weight_format to from_pretrained",
            )
        return self

    def half(self, *args: Any) -> Self:
        raise OptionError(
            "a compiled model cannot be converted", "give weight_format to from_pretrained"
        )

    bfloat16 = double = half

    def _refuse(self, options: Mapping[str, object]) -> None:
        """Those arguments of a call that ask for what has not been compiled."""
        for name, given in options.items():
            if (
                given is not None
                and given is not False
                and (name, given is True) != ("return_dict", True)
            ):
                raise ArgumentError(
                    f"{type(self).__name__} does not take {name}",
                    "leave it out, or use transformers' own model",
                )


def _ready(model: Any, options: Mapping[str, object]) -> Any:
    for name in options:
        raise OptionError(f"{name} is given with a model that is loaded", "leave it out")
    if not isinstance(model, transformers.PreTrainedModel) or isinstance(model, CompiledModel):
        raise OptionError(
            f"from_pretrained cannot take a {type(model).__name__}",
            "give a name, a folder or a model of transformers",
        )
    if model.training or (model.dtype, model.device.type) != (torch.float32, "cpu"):
        raise OptionError("the model is not ready for export", "pass model.float().cpu().eval()")
    return model


def _require_same(
    cls: type,
    folder: Path,
    description: Description,
    weight_format: str | None,
    options: Mapping[str, object],
) -> None:
    if description.kind != cls.__name__:
        raise LoadError(f"{folder} holds a {description.kind}", "load it with that class")
    for name in (name for name, given in options.items() if given is not None):
        raise OptionError(f"{name} is given, but {folder} is compiled already", "leave it out")
    if weight_format not in (None, description.weight_format):
        raise OptionError(
            f"{folder} has {description.weight_format or 'exact'} weights, and not {weight_format}",
            "leave weight_format out, or start from the original model",
        )
