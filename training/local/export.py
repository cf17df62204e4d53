"""Write `graph.onnx`: DeBERTa-v3 for one pair of texts, in int8, without its weights.

    python -m training.local.export

The graph is spelled out rather than traced, because that allows a scale for each token (plain
dynamic quantisation ruins this model) and drops the work that no text changes.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from rag_guard.scorers.local import hub
from rag_guard.scorers.local.weights import (
    ATTENTION_SCALE,
    EPSILON,
    HEADS,
    LAYERS,
    MAX_TOKENS,
    WIDTH,
    Slot,
    write_weights,
)

_RUNTIME = "com.microsoft"


class Graph:
    """Collects nodes. Each method returns the name of its result."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def ints(self, *values: int) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def slice(self, tensor: str, axis: int, start: str, end: str) -> str:
        return self.op("Slice", tensor, start, end, self.ints(axis))

    def norm(self, state: str, name: str) -> str:
        weight, bias = f"{name}.weight", f"{name}.bias"
        return self.op("LayerNormalization", state, weight, bias, epsilon=EPSILON)

    def dense(self, state: str, name: str) -> str:
        """An int8 product in which every token uses the whole range."""
        state = self.op("Mul", state, f"{name}.shrink")
        size = self.op("ReduceMax", self.op("Abs", state), self.ints(-1))
        state = self.op("Div", state, size)
        state = self.op(
            "DynamicQuantizeMatMul", state, f"{name}.weight", f"{name}.scale", domain=_RUNTIME
        )
        return self.op("Add", self.op("Mul", state, size), f"{name}.bias")

    def linear(self, state: str, name: str) -> str:
        return self.op("Gemm", state, f"{name}.weight", f"{name}.bias", transB=1)


class Encoder(Graph):
    """The model over `input_ids` of shape (1, tokens)."""

    def __init__(self) -> None:
        super().__init__()
        ids = self.op("Squeeze", "input_ids", self.ints(0))
        self._find_buckets(self.op("Shape", ids))
        words = self.op("Cast", self.op("Gather", "words", ids), to=TensorProto.FLOAT)
        state = self.norm(words, "embedding_norm")
        for layer in range(LAYERS):
            state = self._layer(state, layer)
        pooled = self.op("Gelu", self.linear(state, "pooler"))
        self.nodes.append(
            helper.make_node("Identity", [self.linear(pooled, "classifier")], ["logits"])
        )

    def _find_buckets(self, length: str) -> None:
        """Find the position table's rows for distances 1 - length to length, and the reverse."""
        middle = self.ints(MAX_TOKENS)
        reach = self.op("Sub", length, self.ints(1))
        first, last = self.op("Sub", middle, reach), self.op("Add", middle, reach)
        self._rising = self.slice("buckets", 0, first, self.op("Add", last, self.ints(2)))
        # Counted from the end, so that the slice can run past the first row.
        stop = self.op("Sub", first, self.ints(2 * MAX_TOKENS + 3))
        self._falling = self.op("Slice", "buckets", last, stop, self.ints(0), self.ints(-1))
        self._length, self._reach = length, reach
        self._skewed = self.op("Concat", self.ints(HEADS), length, self.ints(-1), axis=0)

    def _layer(self, state: str, layer: int) -> str:
        attended = self._attend(state, layer)
        if layer == LAYERS - 1:  # Only the first token reaches the classifier.
            attended = self.slice(attended, 0, self.ints(0), self.ints(1))
            state = self.slice(state, 0, self.ints(0), self.ints(1))
        state = self.op("Add", state, self.dense(attended, f"{layer}.merge"))
        state = self.norm(state, f"{layer}.attention_norm")
        hidden = self.op("Gelu", self.dense(state, f"{layer}.expand"))
        state = self.op("Add", state, self.dense(hidden, f"{layer}.contract"))
        return self.norm(state, f"{layer}.output_norm")

    def _attend(self, state: str, layer: int) -> str:
        heads = self.dense(state, f"{layer}.attend")
        heads = self.op("Reshape", heads, self.ints(-1, 3, HEADS, WIDTH // HEADS))
        heads = self.op("Transpose", heads, perm=[1, 2, 0, 3])
        query, key, value = (
            self.op("Gather", heads, self.op("Constant", value_int=part)) for part in range(3)
        )
        to_position = self._relative(query, f"{layer}.position_keys", self._falling)
        to_content = self._relative(key, f"{layer}.position_queries", self._rising)
        scores = self.op(
            "FusedMatMul", query, key, transB=1, alpha=ATTENTION_SCALE, domain=_RUNTIME
        )
        scores = self.op("Add", scores, to_position)
        scores = self.op("Add", scores, self.op("Transpose", to_content, perm=[0, 2, 1]))
        mixed = self.op("MatMul", self.op("Softmax", scores), value)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[1, 0, 2]), self.ints(-1, WIDTH))

    def _relative(self, content: str, table: str, buckets: str) -> str:
        """Each token's score against its distance to each other token.

        Scores by distance are shifted by one place a row, which a reshape does far faster
        than a gather.
        """
        positions = self.op("Gather", table, buckets, axis=1)
        scores = self.op("FusedMatMul", content, positions, transB=1, domain=_RUNTIME)
        scores = self.op("Reshape", scores, self.ints(HEADS, -1))
        scores = self.slice(scores, 1, self._reach, self.ints(-1))
        return self.slice(self.op("Reshape", scores, self._skewed), 2, self.ints(0), self._length)


def _reference(name: str, slot: Slot) -> TensorProto:
    tensor = TensorProto(
        name=name,
        dims=slot.shape,
        data_type=helper.np_dtype_to_tensor_dtype(slot.dtype),
        data_location=TensorProto.EXTERNAL,
    )
    place = {"location": hub.WEIGHTS, "offset": slot.offset, "length": slot.length}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = hub.download(hub.CHECKPOINT)
        slots = write_weights(checkpoint, load_file(hub.ADAPTER), Path(scratch, hub.WEIGHTS))
    graph = helper.make_graph(
        Encoder().nodes,
        "entailment",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [1, "tokens"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 3])],
        [_reference(name, slot) for name, slot in slots.items()],
    )
    versions = [helper.make_opsetid("", 20), helper.make_opsetid(_RUNTIME, 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=9)
    hub.GRAPH.write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main()
