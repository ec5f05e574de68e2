"""Exported models on PyTorch's tensors and streams, over the mock of `mock_gpu.py`."""

import copy
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, Function, Holder, adder, close, same
from torch import nn
from torch.export import Dim

import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang._runtime.gpu import walker
from wave_lang.errors import ArgumentError, LaunchError, LoadError

ROWS = {0: Dim("rows", min=0, max=1 << 20)}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def compiled(model, *args, shapes=None, target="sm_89"):
    exported = aot.export(model.eval(), args=args, dynamic_shapes=shapes)
    return bytes(exported.compile(None, target=target, verify=False).map_memory())


def layers():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8)).half()


def test_it_has_every_step_that_the_cpus_runtime_has():
    source = (ROOT / "csrc/steps.cpp").read_text()
    names = set(re.findall(r'steps.add\("(\S+)",', source))
    assert len(names) > 20 and names - set(walker._FORMS) == set()


def test_tensors_stay_on_the_card_and_its_current_stream(gpu):
    model, x = layers(), torch.randn(7, 16).half()
    loaded = aot.load(compiled(model, x, shapes=(ROWS,)))
    gpu.transfers.clear()

    def call(rows, stream):
        gpu.stream = stream
        result = loaded(gpu.tensor(x)[:rows])
        assert gpu.holds(result) and not gpu.contexts
        close(result, model(x[:rows]), 4e-3)

    call(7, 0)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, [1, 0, 3], [5, 6, 1 << 40]))
    assert not gpu.transfers and len(gpu.launches) == 9

    on_host = loaded(x.numpy())
    assert isinstance(on_host, np.ndarray) and not gpu.holds(loaded(x)) and gpu.transfers
    close(torch.from_numpy(on_host), model(x), 4e-3)
    with pytest.raises(ArgumentError, match="float32"):
        loaded(gpu.tensor(x.float()))


def test_arguments_may_lie_anywhere_and_share_nothing_with_results(gpu):
    add = tkw.torch_op(adder())

    def function(own, x, total, scale):
        total.add_(x.sum(0))
        twice = add(x, x) * scale
        return twice, twice[1:], x, own.table

    model, x = Holder(function, table=torch.randn(3)), torch.randn(6, 6)
    loaded = aot.load(compiled(model, x, torch.zeros(6), torch.tensor(2.0)))
    shifted = gpu.tensor(torch.cat([torch.zeros(1), x.flatten()]))[1:].view(6, 6)
    for given, step in ((gpu.tensor(x), 1), (shifted, 2), (gpu.tensor(x.T).T, 1)):
        total = gpu.tensor(torch.ones(6 * step))[::step]
        before, results = total._version, loaded(given, total, torch.tensor(3.0))
        close(results, (x * 6, x[1:] * 6, x, model.table))
        close(total, 1 + x.sum(0))
        assert total._version > before and all(map(gpu.holds, results))
        for i, result in enumerate(results):
            result.fill_(i)
        assert [y.unique().tolist() for y in results] == [[0], [1], [2], [3]]
        same(given, x)


def test_a_graph_replays_a_call_on_new_values(gpu):
    model, tokens = nn.Sequential(nn.Embedding(9, 16).half(), layers()), torch.tensor([1, 8, 3])
    loaded, given = aot.load(compiled(model, tokens)), gpu.tensor(tokens)
    for _ in range(3):
        close(loaded(given), model(tokens), 4e-3)
        with pytest.raises(ArgumentError, match="out of range"):
            loaded(gpu.tensor(tokens + 1))
    gpu.launches.clear()
    with gpu.capture() as replay:
        result = loaded(given)
    assert not gpu.launches
    for values in (tokens, tokens.flip(0) - 1):
        given.copy_(values)
        replay()
        close(result, model(values), 4e-3)
    given.fill_(9)
    with pytest.raises(RuntimeError, match="out of range"):
        replay()


def test_a_call_with_known_shapes_is_not_worked_out_again_and_holds_no_memory(gpu, monkeypatch):
    model, x = layers(), torch.randn(4, 7, 16).half()
    loaded = aot.load(compiled(model, x[0], shapes=(ROWS,)))
    held, results = len(gpu.memory), [loaded(gpu.tensor(x[0])), loaded(gpu.tensor(x[1, :2]))]
    monkeypatch.setattr(walker.Walker, "invoke", None)
    results += loaded(gpu.tensor(x[2])), loaded(gpu.tensor(x[3, :2]))
    close(results, [model(y) for y in (x[0], x[1, :2], x[2], x[3, :2])], 4e-3)
    results.clear()
    gc.collect()
    assert len(gpu.memory) == held


def test_a_value_that_is_both_checked_and_used_is_read_in_every_call(gpu):
    def function(x, count):
        torch._check((n := count.item()) >= 1)
        return x.new_ones(n) * x[0]

    x, counts = torch.ones(2), torch.tensor([3, 3, 5], dtype=torch.uint8)
    loaded = aot.load(compiled(Function(function), x, counts[0]))
    assert [len(loaded(gpu.tensor(x), gpu.tensor(n))) for n in counts] == [3, 3, 5]


def test_state_stays_on_the_card_for_each_session_and_in_a_graph(gpu):
    model = Holder(lambda own, x: own.total.add_(x) * 2, total=torch.ones(4))
    first, x = aot.load(compiled(model, torch.ones(4))), gpu.tensor(torch.ones(4))
    second = first.session()
    assert [own(x)[0] for own in (first, first, second)] == [4, 6, 4]
    with gpu.capture() as replay:
        result = first(x)
    replay()
    replay()
    assert [result[0], first(x)[0], second(x)[0]] == [10, 12, 6]
    first.reset()
    assert first(x)[0] == 4


def test_state_may_be_swapped_returned_and_taken_from_an_argument(gpu):
    def function(own, x):
        oldest, own.older, own.old = own.older, own.old, x
        return oldest, own.older * 2

    model = Holder(function)
    model.old, model.older = torch.zeros(2, 3)
    loaded = aot.load(compiled(copy.deepcopy(model), torch.ones(3)))
    for x in torch.randn(6, 3):
        results = loaded(given := gpu.tensor(x))
        given.fill_(9)
        same(results, model(x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + torch.rand_like(x), "draws random numbers"),
        (lambda x: x[x > 0], "takes a size or a branch"),
        (lambda x: torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,)), "takes a size or a branch"),
    ],
)
def test_what_a_graph_would_repeat_wrongly_is_refused(gpu, function, reason):
    x = torch.tensor([3.0, -1, 2, 0])
    loaded, given = aot.load(compiled(Function(function), x), seed=1), gpu.tensor(x)
    close(loaded(given), function(x), 1 if "random" in reason else 0)
    with gpu.capture(), pytest.raises(LaunchError, match=f"{reason}.* CUDA graph cannot"):
        loaded(given)


def test_external_weights_go_to_the_card_once(gpu):
    model, x = layers(), torch.randn(3, 16).half()
    aot.externalize_module_parameters(model)
    loaded = aot.load(compiled(model, x), parameters=model.state_dict())
    gpu.transfers.clear()
    close(loaded(gpu.tensor(x)), model(x), 4e-3)
    assert not gpu.transfers


def test_code_for_a_later_card_is_refused(gpu):
    with pytest.raises((LoadError, LaunchError), match=r"(?s)sm_120.*suits this card"):
        aot.load(compiled(layers(), torch.ones(1, 16).half(), target="sm_120"))


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    )
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    return Function(lambda f, *x: f(*x)[0], model), torch.randint(20, (2, 12)), mask.long()


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4}
    configuration = transformers.LlamaConfig(
        vocab_size=24, num_hidden_layers=1, num_key_value_heads=2, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(configuration)
    return Function(lambda f, x: f(x).logits, model), torch.randint(24, (1, 10))


def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2}
    configuration = transformers.MixtralConfig(
        vocab_size=16, num_hidden_layers=1, num_key_value_heads=1, num_local_experts=2, **sizes
    )
    model = transformers.MixtralModel(configuration)
    return Function(lambda f, x: f(x, use_cache=False)[0], model), torch.randint(16, (1, 8))


def resnet():
    def block(first, norm, second, head, x):
        x = F.max_pool2d(norm(first(x)).relu(), 3, 2, 1)
        return head((x + second(x)).relu().mean((2, 3)))

    parts = nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, 1, 1)
    return Function(block, *parts, nn.Linear(16, 16)), torch.randn(2, 3, 16, 16)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [bert, llama, mixtral, resnet])
def test_a_narrow_model_runs_on_matrix_instructions(gpu, make, dtype):
    model, *args = make()
    args = [x.to(dtype) if x.is_floating_point() else x for x in args]
    loaded = aot.load(compiled(model.to(dtype), *args))
    close(loaded(*map(gpu.tensor, args)), model(*args), 8 * torch.finfo(dtype).eps)
    code = {x.symbol: x.text for x in gpu.handles if not isinstance(x, str)}
    products = [x for x in gpu.launches if re.search("linear|matmul|conv|attention|experts", x)]
    instruction = r"mma\.sync\S+\.f32\.{0}\.{0}\.f32".format(
        "f16" if dtype == torch.half else "bf16"
    )
    assert len(products) >= 3
    for symbol in products:
        assert re.search(
            instruction, code[symbol].split(f".entry {symbol}")[1].split(".entry")[0]
        ), symbol
