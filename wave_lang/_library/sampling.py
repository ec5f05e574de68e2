"""Speculative sampling over a tree of draft tokens."""

import sympy

from wave_lang._ir.dtypes import f32, i32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import HardwareConstraint, WorkgroupConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.control import conditional, set_symbol
from wave_lang._language.ops.elementwise import maximum, minimum, select
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import GET_ITER_ARG, IndexLike, sym
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import Parameters, make_kernel, tensor
from wave_lang._library.indexing import load, store

BATCH, NODES, DEPTH = sym.BATCH_SIZE, sym.NUM_DRAFT_TOKENS, sym.NUM_SPECULATIVE_TOKENS
VOCABULARY, SEQUENCE = sym.VOCAB_SIZE, sym.SEQ_LEN
_NODE = sympy.Symbol("NODE", integer=True)


def _of(memory: Memory, node: IndexLike | Tile) -> Tile:
    return load(memory, [BATCH], {NODES: node})


def _sample(weights: Tile, coin: Tile) -> Tile:
    """The first token whose running weight passes the coin's share, or the last with any."""
    tokens, is_possible = tiles.self_index(VOCABULARY, i32), weights > 0.0
    passes = tiles.cumsum(weights, dim=VOCABULARY) > coin * tiles.sum(weights, dim=VOCABULARY)
    first = tiles.min(select(passes & is_possible, tokens, VOCABULARY - 1), dim=VOCABULARY)
    last = tiles.max(select(is_possible, tokens, -1), dim=VOCABULARY)
    return select(last < 0, first, minimum(first, last))


def sampling_kernel(threshold_acc: float, threshold_single: float) -> WaveKernel:
    """Walks down the tree for as long as some child is accepted, then samples one more token."""

    def speculative_sampling(num_spec_tokens: Tile, **m: Memory) -> None:
        def keep(node: IndexLike | Tile, depth: int | Tile) -> None:
            store(_of(m["retrieve_index"], node), m["accept_index"], [BATCH], {DEPTH: depth})

        def predict(token: Tile, after: Tile) -> None:
            store(token, m["predicts"], [BATCH], {SEQUENCE: _of(m["retrieve_index"], after)})

        zero = tiles.register([BATCH], i32, 0)
        keep(0, 0)

        # The count of visits ends the walk even if the links run in a circle.
        @iterate(
            _NODE,
            start=_of(m["retrieve_next_token"], 0),
            condition=(_NODE >= 0) & (GET_ITER_ARG(0) + 1 < DEPTH) & (GET_ITER_ARG(1) < NODES),
            init_args=[zero, zero, zero, tiles.register([BATCH], f32, 0.0)],
        )
        def walk(depth: Tile, visits: Tile, parent: Tile, rejected: Tile) -> list[Tile]:
            token = _of(m["candidates"], _NODE)
            chance = load(m["target_probs"], [BATCH], {NODES: parent, VOCABULARY: token})
            is_lucky = _of(m["uniform_samples"], parent) <= (rejected + chance) / threshold_acc
            accepts = is_lucky | (chance >= threshold_single)

            @conditional(accepts)
            def descend() -> None:
                predict(token, parent)
                keep(_NODE, depth + 1)

            @conditional(~accepts)
            def rule_out() -> None:
                store(chance, m["draft_probs"], [BATCH], {NODES: parent, VOCABULARY: token})

            following = [
                select(accepts, depth + 1, depth),
                visits + 1,
                select(accepts, _NODE, parent),
                select(accepts, 0.0, rejected + chance),
            ]
            child, sibling = (_of(m[f"retrieve_next_{x}"], _NODE) for x in ("token", "sibling"))
            set_symbol(_NODE, select(accepts, child, sibling))
            return following

        depth, _, last, _ = walk
        write(depth, m["accept_token_num"])
        target, draft = (
            load(m[name], [BATCH, VOCABULARY], {NODES: last})
            for name in ("target_probs", "draft_probs")
        )
        draft = select(depth + 1 == num_spec_tokens, 0.0, draft)
        coin = read(m["uniform_samples_for_final_sampling"])
        predict(_sample(maximum(target - draft, 0.0), coin), last)

    links = ("candidates", "retrieve_index", "retrieve_next_token", "retrieve_next_sibling")
    parameters: Parameters = {
        "uniform_samples": tensor([BATCH, NODES], f32),
        "uniform_samples_for_final_sampling": tensor([BATCH], f32),
        **dict.fromkeys(["target_probs", "draft_probs"], tensor([BATCH, NODES, VOCABULARY], f32)),
        **dict.fromkeys(links, tensor([BATCH, NODES], i32)),
        "num_spec_tokens": i32,
        "predicts": tensor([SEQUENCE], i32),
        "accept_token_num": tensor([BATCH], i32),
        "accept_index": tensor([BATCH, DEPTH], i32),
    }
    constraints = [WorkgroupConstraint(BATCH, 1, 0), HardwareConstraint(threads_per_wave=64)]
    return make_kernel(speculative_sampling, parameters, constraints)
