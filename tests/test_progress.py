import io
import sys
import time

import pytest

from wave_lang import _progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    expected, deadline = "Compiling: kernels, 2 of 2", time.monotonic() + (9 if is_terminal else 0)
    with _progress.step("Compiling", delay=0):
        for item in _progress.counted("kernels", "ab"):
            while item == "b" and expected not in stream.getvalue() and time.monotonic() < deadline:
                time.sleep(0.05)
    assert expected in stream.getvalue() if is_terminal else not stream.getvalue()
