"""Turns the hub's DeBERTa checkpoint into the weights file that `graph.onnx` points to.

The graph holds no weights, only each tensor's offset in that file. `training/local/export.py`
gets those offsets from `write_weights`, so export again after any change to this module.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

Array = NDArray[Any]

LAYERS = 12
HEADS = 6
WIDTH = 384
MAX_TOKENS = 512
EPSILON = 1e-7
ATTENTION_SCALE = (3 * WIDTH // HEADS) ** -0.5
"""DeBERTa sums three attention terms: content, content to position, position to content."""

_PAGE = 4096
"""ONNX Runtime maps aligned tensors instead of reading them, so processes share them."""


class Slot(NamedTuple):
    """Where a tensor lies in the weights file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    length: int


def write_weights(checkpoint: Path, adapter: Mapping[str, Array], target: Path) -> dict[str, Slot]:
    """Write the graph's tensors to `target`, one at a time to keep memory low."""
    slots = {}
    with target.open("wb") as file:
        for name, tensor in _Binder(checkpoint, adapter).tensors():
            file.write(bytes(-file.tell() % _PAGE))
            slots[name] = Slot(tensor.dtype, tensor.shape, file.tell(), tensor.nbytes)
            file.write(np.ascontiguousarray(tensor).data)
    return slots


def position_buckets() -> Array:
    """The position table's row for each distance from -512 to 512. Far distances share rows."""
    near = MAX_TOKENS // 4
    distance = np.arange(-MAX_TOKENS, MAX_TOKENS + 1)
    size = np.clip(np.abs(distance), 1, MAX_TOKENS - 1)
    far = np.ceil(np.log(size / near) / np.log((MAX_TOKENS - 1) / near) * (near - 1)) + near
    buckets: Array = np.where(size <= near, distance, np.sign(distance) * far).astype(np.int64)
    return buckets + MAX_TOKENS // 2


def _quantise(weight: Array) -> tuple[Array, Array]:
    """Int8 values of shape (in, out), and a scale for each output.

    Processors without VNNI add neighbouring products in 16 bits. Scaling by the largest pair,
    not the largest weight, keeps that sum from saturating, so all processors agree.
    """
    size = np.abs(weight)
    scale = (size[:, ::2] + size[:, 1::2]).max(axis=1) / 127
    return np.rint(weight / scale[:, None]).astype(np.int8).T, scale


class _Binder:
    def __init__(self, checkpoint: Path, adapter: Mapping[str, Array]) -> None:
        self._checkpoint: Any = safe_open(checkpoint, framework="numpy")
        self._adapter = adapter

    def tensors(self) -> Iterator[tuple[str, Array]]:
        words = self._checkpoint.get_tensor("deberta.embeddings.word_embeddings.weight")
        yield "words", words.astype(np.float16)
        yield "buckets", position_buckets()
        yield from self._plain("embedding_norm", "deberta.embeddings.LayerNorm")
        for layer in range(LAYERS):
            for name, tensor in self._layer(f"deberta.encoder.layer.{layer}"):
                yield f"{layer}.{name}", tensor
        yield from self._plain("pooler", "pooler.dense")
        yield from self._plain("classifier", "classifier")

    def _layer(self, layer: str) -> Iterator[tuple[str, Array]]:
        query, key, value = (f"{layer}.attention.self.{n}_proj" for n in ("query", "key", "value"))
        yield "position_keys", self._positions(key)
        yield "position_queries", self._positions(query)
        yield from self._dense("attend", query, key, value)
        yield from self._dense("merge", f"{layer}.attention.output.dense")
        yield from self._plain("attention_norm", f"{layer}.attention.output.LayerNorm")
        yield from self._dense("expand", f"{layer}.intermediate.dense")
        yield from self._dense("contract", f"{layer}.output.dense")
        yield from self._plain("output_norm", f"{layer}.output.LayerNorm")

    def _get(self, name: str) -> Array:
        """A tensor of the checkpoint, with the adapter's low-rank change if it has one."""
        tensor: Array = self._checkpoint.get_tensor(name).astype(np.float32)
        if f"{name}.up" in self._adapter:
            up, down = (self._adapter[f"{name}.{part}"] for part in ("up", "down"))
            tensor += up.astype(np.float32) @ down.astype(np.float32)
        return tensor

    def _plain(self, name: str, module: str) -> Iterator[tuple[str, Array]]:
        yield f"{name}.weight", self._get(f"{module}.weight")
        yield f"{name}.bias", self._get(f"{module}.bias")

    def _dense(self, name: str, *modules: str) -> Iterator[tuple[str, Array]]:
        """Linear modules with one input, as one int8 product.

        A few input channels are far larger than the rest, and would leave those no precision.
        The graph shrinks each channel by its typical size, and the weights grow to match.
        """
        weight = np.concatenate([self._get(f"{module}.weight") for module in modules])
        typical = self._adapter[f"{modules[0]}.input_size"].astype(np.float32)
        spread = np.sqrt(np.maximum(typical, np.median(typical)) / np.abs(weight).max(axis=0))
        values, scale = _quantise(weight * spread)
        yield f"{name}.shrink", 1 / spread
        yield f"{name}.weight", values
        yield f"{name}.scale", scale
        yield f"{name}.bias", np.concatenate([self._get(f"{module}.bias") for module in modules])

    def _positions(self, module: str) -> Array:
        """The position table through a projection. No text changes it, so it is done once."""
        table = self._get("deberta.encoder.rel_embeddings.weight")
        table -= table.mean(axis=1, keepdims=True)
        table /= np.sqrt(table.var(axis=1, keepdims=True) + EPSILON)
        table *= self._get("deberta.encoder.LayerNorm.weight")
        table += self._get("deberta.encoder.LayerNorm.bias")
        projected: Array = table @ self._get(f"{module}.weight").T + self._get(f"{module}.bias")
        projected *= ATTENTION_SCALE
        return projected.reshape(MAX_TOKENS, HEADS, -1).transpose(1, 0, 2)
