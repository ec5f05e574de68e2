"""The part of a recurrent layer that goes step by step, with its state kept in the kernel."""

import functools
from collections.abc import Callable, Sequence

from wave_lang._ir.dtypes import DataType, f32, i64
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import WorkgroupConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.elementwise import cast, maximum, sigmoid, tanh
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read, write
from wave_lang._language.ops.reshaping import narrow
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import make_cpu_operator
from wave_lang._library.indexing import at, load, store
from wave_lang._torch.operator import KernelOperator

B, D, G, J, K, N, T, STEP = sym.B, sym.D, sym.G, sym.J, sym.K, sym.N, sym.T, sym.STEP
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _cell(mode: str, x: Sequence[Tile], y: Sequence[Tile], state: Sequence[Tile]) -> list[Tile]:
    """The next state, from each gate's part that is due to the input, and to the last state."""
    if mode == "gru":
        new = tanh(x[2] + sigmoid(x[0] + y[0]) * y[2])
        return [new + sigmoid(x[1] + y[1]) * (state[0] - new)]
    if mode == "lstm":
        kept, added = sigmoid(x[1] + y[1]) * state[1], sigmoid(x[0] + y[0]) * tanh(x[2] + y[2])
        memory = kept + added
        return [sigmoid(x[3] + y[3]) * tanh(memory), memory]
    return [tanh(x[0] + y[0]) if mode == "rnn_tanh" else maximum(x[0] + y[0], 0.0)]


@functools.cache
def recurrence_operator(
    mode: str, size: int, projects: bool, dtype: DataType, reference: Callable[..., object]
) -> KernelOperator:
    """For `T` steps of a batch `B`, in `D` directions, with `G` gates of that `size`.

    The inputs' part of the gates is given. Each gate has a weight. The results are each step's
    output, and the last state.
    """
    width = sym.P if projects else N
    states = {"hidden": [D, B, width]} | ({"memory": [D, B, N]} if mode == "lstm" else {})

    def recurrence(gates: Memory, bias: Memory, out: Memory, **given: Memory) -> None:
        def product(x: Tile, weight: str, acc: Tile) -> Tile:
            return tiles.mma(x, cast(read(given[weight]), f32), acc)

        first = [cast(read(given[name]), f32) for name in states]

        @iterate(STEP, first, start=0, condition=STEP < T)
        def last(*state: Tile) -> Sequence[Tile]:
            time, hidden = STEP + at(D) * (T - 1 - 2 * STEP), narrow(state[0], width, 0, K)
            x, y = [], []
            for gate in range(GATES[mode]):
                start = tiles.broadcast(cast(load(bias, [D, N], {G: gate}), f32), [D, B, N])
                y.append(product(hidden, f"weight{gate}", start))
                x.append(cast(load(gates, [D, B, N], {T: time, G: gate}), f32))
            new = _cell(mode, x, y, state)
            if projects:
                zeros = tiles.register(states["hidden"], f32, 0.0)
                new[0] = product(narrow(new[0], N, 0, J), "projection", zeros)
            store(cast(new[0], dtype), out, states["hidden"], {T: time})
            set_symbol(STEP, tiles.scalar(STEP + 1, i64))
            return new

        for name, found in zip(states, last if len(states) > 1 else [last], strict=True):
            write(cast(found, dtype), given[f"last_{name}"])

    parameters = {
        "gates": ([T, B, D, G, N], dtype),
        "bias": ([D, G, N], dtype),
        **{name: (dims, dtype) for name, dims in states.items()},
        **{f"weight{gate}": ([D, N, K], dtype) for gate in range(GATES[mode])},
        "projection": ([D, width, J], dtype) if projects else None,
        "out": ([T, B, D, width], dtype),
        **{f"last_{name}": (dims, dtype) for name, dims in states.items()},
    }
    constraints = [WorkgroupConstraint(B, 32, 0), WorkgroupConstraint(D, 1, 1)]
    own = functools.partial(reference, mode)
    return make_cpu_operator(recurrence, own, parameters, constraints, subs={"N": size}, name=mode)
