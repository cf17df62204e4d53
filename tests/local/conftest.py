"""The real model, and a tiny one of our own making for what does not depend on its skill."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rag_guard.scorers.local import LocalScorer, ModelError


@pytest.fixture(scope="session")
def scorer():
    scorer = LocalScorer(threads=1)
    try:
        scorer.load()
    except ModelError as error:
        if "cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    return scorer


@pytest.fixture
def own_folder(tmp_path):
    """A model that entails everything, unless it reads "zebra" in the claim or "veto" before."""
    folder = tmp_path / "my-model"
    (folder / "onnx").mkdir(parents=True)
    words = {"[UNK]": 0, "[SEP]": 1, "zebra": 2, "veto": 3}
    tokenizer = Tokenizer(models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A", pair="$A [SEP] $B:1", special_tokens=[("[SEP]", 1)]
    )
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"id2label": {"0": "ENTAILMENT", "1": "other"}, "max_position_embeddings": 66}
    (folder / "config.json").write_text(json.dumps(config))

    table = np.tile(np.float32([8, 0]), (8, 1))
    table[[3, 4 + 2], 1] = 16
    constants = {"table": table, "four": np.int64(4)}
    nodes = [
        helper.make_node("Mul", ["token_type_ids", "four"], ["shift"]),
        helper.make_node("Add", ["input_ids", "shift"], ["rows"]),
        helper.make_node("Gather", ["table", "rows"], ["each"]),
        helper.make_node("ReduceMax", ["each"], ["logits"], axes=[1], keepdims=0),
    ]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "tokens"])
        for name in ("input_ids", "attention_mask", "token_type_ids")
    ]
    output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 2])
    tensors = [numpy_helper.from_array(np.array(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "own", inputs, [output], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    (folder / "onnx/model.onnx").write_bytes(model.SerializeToString())
    return folder
