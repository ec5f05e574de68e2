"""`WaveModelForCausalLM`, against the model that it is made from."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import close
from small_models import CAUSAL, causal, generate_alike, padded_batch
from tokenizers import Tokenizer, models, pre_tokenizers

from wave_lang import errors
from wave_lang._cli.main import main
from wave_lang.hf import WaveModel, WaveModelForCausalLM

SAMPLE = Path(__file__).parents[1] / "data" / "folder-1"


@pytest.fixture(scope="module")
def pair():
    model = causal("llama")
    for x in (model.lm_head, model.model.layers[0]):  # which are then stored narrow
        x.load_state_dict({name: own.bfloat16() for name, own in x.state_dict().items()})
    return WaveModelForCausalLM.from_pretrained(model), model


def numbers_tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(200)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for turn in messages %}{{ turn.content }} 5 {% endfor %}"
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", chat_template=template)


def test_one_compiled_model(pair, tmp_path, monkeypatch, capsys):
    """The parts share a worker, and so one compile."""
    generates_as_transformers_does(*pair)
    goes_on_from_a_cache(*pair, monkeypatch)
    refuses_what_it_cannot_do(pair[0])
    is_saved_for_pipelines_and_chats(*pair, tmp_path, monkeypatch, capsys)


def generates_as_transformers_does(ours, theirs):
    batch, long = padded_batch(), torch.randint(3, 200, (1, 600))
    close(ours(long).logits, theirs(long).logits, 1e-3)
    close(*(x(long, logits_to_keep=100).logits for x in (ours, theirs)), 1e-3)
    stop = hf.StoppingCriteriaList([lambda tokens, _: tokens[:, -1] % 5 == 0])
    for options in (
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 9, "repetition_penalty": 1.3},
        {"stopping_criteria": stop},
        {"use_cache": False},
        {"suppress_tokens": [*range(90), 999], "begin_suppress_tokens": list(range(90, 190))},
    ):
        generate_alike(ours, theirs, **batch, **options)
    generate_alike(ours, theirs, inputs=long[:, :1], max_new_tokens=300, eos_token_id=None)
    generate_alike(ours, theirs, inputs=long[:, :9].repeat(1, 3), prompt_lookup_num_tokens=3)
    prompts = [long[:, :n] for n in (5, 80, 33, 81)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: ours.generate(x, max_new_tokens=9), prompts))
    assert all(x.equal(theirs.generate(y, max_new_tokens=9)) for x, y in zip(found, prompts))  # noqa: B905


def goes_on_from_a_cache(ours, theirs, monkeypatch):
    counts, prefill = [], ours._compiled.prefill
    first = generate_alike(ours, theirs, inputs=torch.randint(3, 200, (1, 40)), eos_token_id=None)
    with monkeypatch.context() as patch:
        patch.setattr(
            ours._compiled, "prefill", lambda *x: counts.append(x[0][0].numel()) or prefill(*x)
        )
        generate_alike(ours, theirs, inputs=(second := torch.cat([first, first[:, :6]], 1)))
        second[0, 20] += 1
        generate_alike(ours, theirs, inputs=second)
    assert counts == [7, 36]
    cache = ours(first[:, :30]).cache
    close(cache.layers[1].keys, theirs(first[:, :30]).cache.layers[1].keys)
    close(ours(first[:, 30:], cache=cache).logits, theirs(first).logits[:, 30:], 1e-3)


def refuses_what_it_cannot_do(ours):
    tokens = torch.ones(1, 4, dtype=torch.int64)
    for problem, call in {
        "limit is 700": lambda: ours(tokens.repeat(1, 200)),
        "out of range for size 200": lambda: ours(tokens * 200),
        "not a matrix": lambda: ours(tokens[0]),
        "mask has shape": lambda: ours(tokens, tokens[:, 1:]),
        "DynamicCache": lambda: ours(tokens, cache=hf.DynamicCache()),
        "has 1 sequences": lambda: ours(tokens.T, cache=ours(tokens).cache),
        "output_hidden_states": lambda: ours(tokens, output_hidden_states=True),
        "cache_implementation": lambda: ours.generate(tokens, cache_implementation="static"),
        "cannot move": lambda: ours.to(torch.float16),
        "cannot be converted": ours.half,
    }.items():
        with pytest.raises(errors.WaveError, match=problem):
            call()


def is_saved_for_pipelines_and_chats(ours, theirs, folder, monkeypatch, capsys):
    tokenizer = numbers_tokenizer()
    for each in (ours, tokenizer):
        each.save_pretrained(folder)
    monkeypatch.setattr("wave_lang._export.pipeline.export_programs", None)
    again = WaveModelForCausalLM.from_pretrained(folder)
    again.save_pretrained(folder)
    pipelines = (hf.pipeline("text-generation", x, tokenizer=tokenizer) for x in (again, theirs))
    found, expected = (x("7 8 9", do_sample=False, max_new_tokens=5) for x in pipelines)
    assert found == expected

    lines = iter(["7 8 9", "", "11"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines, None) or _blank_or_end(lines))
    capsys.readouterr()
    assert main(["chat", str(folder), "--max-new-tokens", "4"]) == 0
    first = theirs.generate(torch.tensor([[7, 8, 9, 5]]), max_new_tokens=4)[0, 4:]
    assert capsys.readouterr().out.splitlines()[0] == tokenizer.decode(first)

    for problem, call in {
        "holds a WaveModelForCausalLM": lambda: WaveModel.from_pretrained(folder),
        "has exact weights": lambda: type(ours).from_pretrained(folder, weight_format="int4"),
    }.items():
        with pytest.raises(errors.WaveError, match=problem):
            call()


def _blank_or_end(lines):
    if not lines.__length_hint__():
        raise EOFError
    return ""


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", list(CAUSAL)[1:])
def test_other_architectures(name):
    ours = WaveModelForCausalLM.from_pretrained(theirs := causal(name), verify=False)
    generate_alike(ours, theirs, **padded_batch())
    generate_alike(ours, theirs, inputs=torch.tensor([[7]]), num_beams=2)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("weight_format", "error"), [("int8", 0.06), ("int4", 0.4), ("bf16", 0.02)]
)
def test_weight_formats(weight_format, error, tmp_path):
    causal("llama").bfloat16().save_pretrained(tmp_path)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ours = WaveModelForCausalLM.from_pretrained(tmp_path, weight_format=weight_format)
    tokens = padded_batch()["input_ids"]
    result, exact = ours(tokens[:, :-1]), theirs(tokens).logits
    found = torch.cat([result.logits, ours(tokens[:, -1:], cache=result.cache).logits], 1)
    assert 1e-4 < (found - exact).norm() / exact.norm() < error
    assert result.cache.layers[0].keys.itemsize == 2


def test_other_state_is_refused_by_name():
    config = hf.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
    with pytest.raises(errors.ExportError, match="MambaForCausalLM cannot generate here"):
        WaveModelForCausalLM.from_pretrained(hf.MambaForCausalLM(config).eval())


def test_a_folder_of_format_1_opens_and_a_later_one_is_refused(tmp_path):
    found = WaveModelForCausalLM.from_pretrained(SAMPLE).generate(torch.tensor([[7, 8, 9]]))
    assert found[0].tolist() == json.loads((SAMPLE / "expected.json").read_text())
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    for text, problem in (('{"format": 2}', "upgrade"), ('{"form', "damaged")):
        (tmp_path / "wave_lang.json").write_text(text)
        with pytest.raises(errors.LoadError, match=problem):
            WaveModelForCausalLM.from_pretrained(tmp_path)
