"""Each page's blocks of code run, in order, in an empty folder."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from wave_lang._cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_the_code_on_a_page_runs_and_checks_itself(page, tmp_path, monkeypatch):
    source = blocks(page, "python")
    assert "assert" in source
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(source)
    runpy.run_path("page.py")
    for command in re.findall(r"^wave-lang (.*)", blocks(page, "sh"), re.MULTILINE):
        assert main(shlex.split(command, comments=True)) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_points_to_exists(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in (re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles)
    for script in re.findall(r"\b(?:benchmarks|examples|tests)/\w+\.py", page.read_text()):
        assert (ROOT / script).exists()
    for task in re.findall(r"\./run (\w+)", page.read_text()):
        assert re.search(rf"^  {task}\)", (ROOT / "run").read_text(), re.MULTILINE)
