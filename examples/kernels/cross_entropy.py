"""Cross entropy over a large vocabulary, with a label that is ignored."""

import torch
import torch.nn.functional as F
from gallery import Case, run, with_gradients

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32, i64

M, V = tkl.sym.M, tkl.sym.V


@tkw.wave()
def cross_entropy(logits: Memory[M, V, f32], labels: Memory[M, i64], loss: Memory[M, f32]):
    row, label = tkw.read(logits), tkw.read(labels)
    top = tkw.max(row, dim=V)
    chosen = tkw.read(logits, at={V: label}, mask=label != -100)
    total = top + tkw.log(tkw.sum(tkw.exp(row - top), dim=V))
    tkw.write(tkw.select(label != -100, total - chosen, 0.0), loss)


def cases(small=False):
    m, v = (7, 1003) if small else (256, 32_000)
    logits, labels = (
        3 * torch.randn(m, v),
        torch.randint(v, (m,)).index_fill(0, torch.tensor(1), -100),
    )
    operator = tkw.torch_op(cross_entropy)
    functions = (
        lambda x: operator(x, labels),
        lambda x: F.cross_entropy(x, labels, reduction="none"),
    )
    yield Case("Cross entropy, both passes", *(with_gradients(f, logits) for f in functions))


if __name__ == "__main__":
    run(cases)
