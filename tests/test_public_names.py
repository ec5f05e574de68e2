"""What has been released stays. A new public name must be added to the list on purpose."""

import enum
import importlib
import inspect
from pathlib import Path

import wave_lang

LIST = Path(__file__).parent / "data" / "public-names.txt"
PUBLIC = "aot debugging dynamo errors hf kernel ops runtime support transforms"
ROOT = Path(wave_lang.__file__).parent


def public_modules():
    for path in sorted(ROOT.rglob("*.py")):
        parts = [x for x in path.relative_to(ROOT).with_suffix("").parts if x != "__init__"]
        if parts and parts[0] in PUBLIC.split():
            yield importlib.import_module(".".join(["wave_lang", *parts]))


def arguments(x):
    if isinstance(x, enum.EnumType):  # whose signature is Python's, and changes with it
        return ""
    if not (inspect.isfunction(x) or (inspect.isclass(x) and inspect.isfunction(x.__init__))):
        return ""
    return f"({', '.join(inspect.signature(x).parameters)})"


def public_names():
    return {
        f"{module.__name__.removeprefix('wave_lang.')}.{name}{arguments(getattr(module, name))}"
        for module in public_modules()
        for name in getattr(module, "__all__", ())
    }


def test_the_public_names_and_their_arguments_are_those_listed():
    listed, found = set(LIST.read_text().splitlines()), public_names()
    assert not listed - found, "a released name or argument is gone"
    assert not found - listed, f"if these are meant to be public, run {Path(__file__).name}"


if __name__ == "__main__":
    LIST.write_text("".join(f"{name}\n" for name in sorted(public_names())))
