"""Logs and their page, the interpreter's reports, bound checks and locations."""

import inspect
import math
import re
import shutil

import pytest
import torch
from helpers import K, M, N, build, close, gemm, gemm_tiling, run, same, strays
from playwright.sync_api import sync_playwright

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang.debugging.html_viewer import html_viewer
from wave_lang.kernel.lang.global_symbols import WORKGROUP_0
from wave_lang.support.location_config import LocationCaptureConfig, LocationCaptureLevel

i = tkw.IndexMapping.iterator(0)
VECTOR = tkl.Memory[M, tkl.f32]
IN_EIGHTS = [tkw.WorkgroupConstraint(M, 8, 0)]


def marked_line(kernel):
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    return first + next(n for n, line in enumerate(lines) if "# here" in line)


def test_logs_keep_each_step_and_reach_the_printer_and_the_handler(target, capsys):
    handled = []

    @tkw.wave(gemm_tiling(16, 16, 8))
    def kernel(
        a: tkl.Memory[M, K, tkl.f32], b: tkl.Memory[N, K, tkl.f32], c: tkl.Memory[M, N, tkl.f32]
    ):
        @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
        def total(acc):
            tkw.debug_log(tkw.read(a) > 0)
            acc = tkw.mma(tkw.read(a), tkw.read(b), acc)
            tkw.debug_log(acc, "sums", [(tkl.sym.STEP, K, 3)], printer=None, handler=handled.append)
            return acc

        tkw.write(total, c)

    kernel = build(kernel, target, {K: 37}, [M, N])
    for rows in (19, 3):
        a, b, c, logs = torch.randn(rows, 37), torch.randn(21, 37), torch.empty(rows, 21), {}
        kernel(a, b, c, debug_logs=logs)
        same(logs["debug_log_output_0"]["value"], a > 0)
        close(logs["sums"]["value"], torch.stack([a[:, :n] @ b[:, :n].T for n in (8, 16, 37)]))
        assert logs["sums"]["symbolic_shape"] == (tkl.sym.STEP, M, N)
        assert handled.pop() is logs and not handled
        assert capsys.readouterr().out == f"debug_log_output_0 {a > 0}\n"


def test_a_direct_call_logs_every_time_and_an_operator_cannot():
    seen = []

    @tkw.wave()
    def kernel(x: VECTOR, out: VECTOR):
        tkw.debug_log(tkw.read(x) * 2, printer=lambda label, value: seen.append(value.tolist()))
        tkw.write(tkw.read(x), out)

    for value in (1.0, 2.0):
        run(kernel, torch.tensor([value]), shape=1)
    assert seen == [[2], [4]]
    with pytest.raises(errors.UnsupportedError, match="has a debug_log"):
        tkw.torch_op(kernel)


def test_the_page_in_a_browser(tmp_path):
    label = '</script><img src=x onerror="document.title=1"> & <!-- LOGS_GO_HERE é'
    steps = torch.arange(2 * 40 * 30.0).view(2, 40, 30)
    steps[1, 39, 29] = math.nan
    tensors = {
        label: steps,
        "large": torch.tensor(2**62 + 1),
        "empty": torch.zeros(0, 3).bfloat16(),
    }
    logs = {
        name: {
            "value": x,
            "symbolic_shape": ["<b>STEP", "M", "N"][3 - x.ndim :],
            "iteration_dimensions": ["STEP"] * (x.ndim == 3),
        }
        for name, x in tensors.items()
    }
    html_viewer(logs, path := tmp_path / "view.html")
    browser = shutil.which("chromium") or shutil.which("chromium-browser")  # else its own
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", faults.append)
        page.goto(path.as_uri())
        assert page.locator("h2").all_text_contents() == list(logs)
        assert page.title() == "Kernel logs" and not page.locator("img, b").count()
        first, large, _ = page.locator("section").all()
        assert "1 not finite" in first.inner_text()
        assert large.locator("td").all_text_contents() == [str(2**62 + 1)]
        for box, text in zip(first.locator("input").all(), ("1", "38", "28"), strict=True):
            box.fill(text)
        assert first.locator("td").all_text_contents() == ["2368", "2369", "2398", "nan"]
        assert (requests, faults) == ([path.as_uri()], [])


@tkw.wave(IN_EIGHTS)
def reads_too_far(x: VECTOR, out: VECTOR):
    tile = tkw.read(x, mapping=tkw.IndexMapping(1, {M: i + 1}, {M: i}))  # here
    tkw.write(tile, out)


@tkw.wave(IN_EIGHTS)
def writes_too_early(x: VECTOR, out: VECTOR):
    tkw.write(tkw.read(x), out, mapping=tkw.IndexMapping(1, {M: i}, {M: i - 2}))  # here


@tkw.wave(IN_EIGHTS)
def reads_unwritten(x: VECTOR, out: VECTOR):
    scratch = tkw.allocate([M], [8], tkl.f32)
    tkw.write(tkw.read(x), scratch, bounds={M: 19})
    tkw.write(tkw.read(scratch), out)  # here


@tkw.wave(IN_EIGHTS)
def races(x: VECTOR, out: VECTOR):
    tkw.write(tkw.read(x), out, mapping=tkw.IndexMapping(1, {M: i}, {M: i % 16}))  # here


@tkw.wave(IN_EIGHTS)
def races_later(x: VECTOR, out: VECTOR):
    tkw.write(tkw.read(x), out)

    @tkw.conditional(WORKGROUP_0 > 1)
    def last():
        tkw.write(-1.0, out, mapping=tkw.IndexMapping(1, {M: i}, {M: i - 16}))  # here


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (reads_too_far, r"read at x\[20\], which is outside its shape \[20\]"),
        (writes_too_early, r"write at out\[-2\]"),
        (reads_unwritten, r"allocation.0\[3\], which nothing has written"),
        (races, r"workgroups 0 and 2 write different values to out\[0\]"),
        (races_later, r"workgroups 0 and 2 write different values to out\[0\]"),
    ],
)
def test_the_interpreter_reports(kernel, problem):
    with pytest.warns(errors.KernelWarning, match=problem) as warnings:
        run(build(kernel, "interpreter", {M: 20}), torch.arange(20.0), shape=20)
    assert [(w.filename, w.lineno) for w in warnings] == [(__file__, marked_line(kernel))]


def test_workgroups_may_write_the_same_value():
    x = torch.tensor([math.nan, 1]).repeat(10)
    same(run(build(races, "interpreter", {M: 20}), x, shape=16), x[:16])


@strays
@pytest.mark.parametrize("kernel", [reads_too_far, writes_too_early])
def test_a_bound_check_raises(kernel, target):
    checked = build(kernel, target, {M: 20}, use_bound_check=True)
    with pytest.raises(errors.BoundsError) as caught:
        run(checked, torch.ones(20), shape=20)
    assert caught.value.location.line == marked_line(kernel)


def test_a_bound_check_passes_padding():
    a = torch.randn(5, 9)
    kernel = build(gemm(), dynamic=[M, N, K], use_bound_check=True)
    close(run(kernel, a, a, shape=(5, 5)), a @ a.T)


@pytest.mark.parametrize("level", LocationCaptureLevel)
def test_locations_reach_the_mlir(level):
    def helper(x):
        return tkw.sqrt(x)

    @tkw.wave()
    def kernel(x: VECTOR, out: VECTOR):
        tkw.write(helper(tkw.read(x)), out)  # here

    build(kernel, subs={M: 1})
    built = build(kernel, subs={M: 1}, location_capture_config=LocationCaptureConfig(level))
    assert run(built, torch.tensor([4.0]), shape=1).item() == 2
    line = next(line for line in built.asm.splitlines() if "math.sqrt" in line)
    frames = re.findall(r'"([^"]+)":(\d+):(\d+)', line)
    own = [(int(row), int(column)) for file, row, column in frames if file == __file__]
    expected = [(marked_line(kernel) - 4, 16), (marked_line(kernel), 19)]
    assert own[:2] == expected[: level.value]
    has_system = any(file.endswith("tracer.py") for file, _, _ in frames)
    assert has_system == (level == LocationCaptureLevel.STACK_TRACE_WITH_SYSTEM)
