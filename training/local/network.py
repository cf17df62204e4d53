"""DeBERTa-v3 with a low-rank adapter, written to train quickly on one CPU core."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from rag_guard.scorers.local import weights
from rag_guard.scorers.local.weights import ATTENTION_SCALE, HEADS, LAYERS, MAX_TOKENS, WIDTH

RANK = 24
FIRST_ADAPTED_LAYER = 3
# Queries and keys also project the positions; leaving them alone keeps those constant.
_ADAPTED = (
    "attention.self.value_proj",
    "attention.output.dense",
    "intermediate.dense",
    "output.dense",
)


class Network:
    """Maps pairs of premise and claim, as tokens, to the logits of the three labels."""

    def __init__(self, checkpoint: Path) -> None:
        self._weights = load_file(checkpoint)
        self._buckets = torch.from_numpy(weights.position_buckets())
        table = self._weights["deberta.encoder.rel_embeddings.weight"]
        self.adapter: dict[str, Tensor] = {}
        self.input_sizes: dict[str, Tensor] | None = None
        """When a dictionary, collects the largest value of each linear module's input channels."""
        table = self._norm(table, "deberta.encoder.LayerNorm")
        self._positions = {
            module: self._heads(self._linear(table[None], module)) * ATTENTION_SCALE
            for layer in range(LAYERS)
            for name in ("key", "query")
            for module in [f"deberta.encoder.layer.{layer}.attention.self.{name}_proj"]
        }

    def add_adapter(self) -> None:
        """Start an adapter that changes nothing."""
        for layer in range(FIRST_ADAPTED_LAYER, LAYERS):
            for module in _ADAPTED:
                name = f"deberta.encoder.layer.{layer}.{module}.weight"
                outputs, inputs = self._weights[name].shape
                down = torch.randn(RANK, inputs) * inputs**-0.5
                self.adapter[f"{name}.down"] = down.requires_grad_()
                self.adapter[f"{name}.up"] = torch.zeros(outputs, RANK, requires_grad=True)

    def __call__(self, pairs: Sequence[Sequence[int]]) -> Tensor:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p) for p in pairs], batch_first=True)
        mask = torch.where(ids == 0, -1e4, 0.0)[:, None, None]
        words = self._weights["deberta.embeddings.word_embeddings.weight"][ids]
        state = self._norm(words, "deberta.embeddings.LayerNorm")
        for index in range(LAYERS):
            layer = f"deberta.encoder.layer.{index}"
            attended = self._attend(state, mask, f"{layer}.attention.self")
            if index == LAYERS - 1:  # Only the first token reaches the classifier.
                attended, state = attended[:, :1].contiguous(), state[:, :1]
            state = state + self._linear(attended, f"{layer}.attention.output.dense")
            state = self._norm(state, f"{layer}.attention.output.LayerNorm")
            hidden = functional.gelu(self._linear(state, f"{layer}.intermediate.dense"))
            state = state + self._linear(hidden, f"{layer}.output.dense")
            state = self._norm(state, f"{layer}.output.LayerNorm")
        pooled = functional.gelu(self._linear(state[:, 0], "pooler.dense"))
        return self._linear(pooled, "classifier")

    def _attend(self, state: Tensor, mask: Tensor, module: str) -> Tensor:
        query, key, value = (
            self._heads(self._linear(state, f"{module}.{name}_proj"))
            for name in ("query", "key", "value")
        )
        length = state.shape[1]
        distances = torch.arange(1 - length, length + 1)
        falling, rising = (self._buckets[MAX_TOKENS + sign * distances] for sign in (-1, 1))
        to_position = _skew(query @ self._positions[f"{module}.key_proj"][:, :, falling].mT)
        to_content = _skew(key @ self._positions[f"{module}.query_proj"][:, :, rising].mT)
        scores = (query * ATTENTION_SCALE) @ key.mT + mask + to_position
        scores = scores + to_content.mT.contiguous()
        return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)

    def _heads(self, state: Tensor) -> Tensor:
        return state.unflatten(-1, (HEADS, -1)).transpose(1, 2)

    def _norm(self, state: Tensor, module: str) -> Tensor:
        weight, bias = self._weights[f"{module}.weight"], self._weights[f"{module}.bias"]
        return functional.layer_norm(state, (WIDTH,), weight, bias, weights.EPSILON)

    def _linear(self, state: Tensor, module: str) -> Tensor:
        if self.input_sizes is not None:
            size = state.flatten(0, -2).abs().amax(0)
            self.input_sizes[module] = size.maximum(self.input_sizes.get(module, size))
        name = f"{module}.weight"
        output = functional.linear(state, self._weights[name], self._weights[f"{module}.bias"])
        if f"{name}.up" not in self.adapter:
            return output
        up, down = (self.adapter[f"{name}.{part}"] for part in ("up", "down"))
        change = state.flatten(0, 1) @ down.T
        return torch.addmm(output.flatten(0, 1), change, up.T).view_as(output)


def _skew(scores: Tensor) -> Tensor:
    """Turn each token's scores by distance into scores by the other token's place."""
    length = scores.shape[-2]
    return scores.flatten(-2)[..., length - 1 : -1].unflatten(-1, (length, -1))[..., :length]
