"""A Llama as two entry points, whose KV cache is state of a fixed size."""

import torch

from wave_lang import aot


class LayerCache(torch.nn.Module):
    def __init__(self, shape, dtype):
        super().__init__()
        self.register_buffer("keys", torch.zeros(shape, dtype=dtype), persistent=False)
        self.register_buffer("values", torch.zeros(shape, dtype=dtype), persistent=False)


class Cache:
    """As much of a `transformers` cache as its attention layers use."""

    def __init__(self, layers, positions):
        self.layers, self.positions = layers, positions

    def update(self, keys, values, number, *_, **__):
        layer = self.layers[number]
        return (
            layer.keys.index_copy_(2, self.positions, keys),
            layer.values.index_copy_(2, self.positions, values),
        )


class Generator(torch.nn.Module):
    def __init__(self, model, capacity):
        super().__init__()
        config, self.model, self.capacity = model.config, model, capacity
        shape = (1, config.num_key_value_heads, capacity, config.head_dim)
        layers = (LayerCache(shape, model.dtype) for _ in range(config.num_hidden_layers))
        self.cache = torch.nn.ModuleList(layers)
        self.register_buffer("length", torch.zeros([], dtype=torch.int64), persistent=False)

    def forward(self, tokens, positions):
        """The logits of the token that follows."""
        self.length.copy_(positions[-1] + 1)
        is_seen = torch.arange(self.capacity) <= positions[:, None]
        return self.model(
            input_ids=tokens[None],
            attention_mask=is_seen[None, None],
            position_ids=positions[None],
            past_key_values=Cache(self.cache, positions),
            logits_to_keep=1,
        ).logits[0, 0]


def entry_points(model, capacity=1024):
    programs = aot.FxProgramsBuilder(Generator(model, capacity).eval())
    length = torch.export.Dim("length", min=1, max=capacity)

    @programs.export_program(args=(torch.arange(5),), dynamic_shapes={"tokens": {0: length}})
    def prefill(generator, tokens):
        return generator(tokens, torch.arange(tokens.shape[0]))

    @programs.export_program(args=(torch.tensor(0),))
    def decode(generator, token):
        return generator(token[None], generator.length[None].clone())

    return programs
