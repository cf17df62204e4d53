"""Write the logits that the tests compare the ONNX model with, from transformers in float32.

python -m training.local.reference
"""

from __future__ import annotations

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rag_guard.scorers.local import hub

TARGET = Path(__file__).parents[2] / "tests/local/reference.json"
_POLICY = (
    "Returns are accepted within 30 days of delivery. The shop pays for return postage. "
    "Refunds go back to the card that was used, and take up to five working days. "
)
_FILLER = " ".join(f"Aisle {n} is restocked on day {n + 2}." for n in range(1, 36))
_PAIRS = (
    (_POLICY, "Sending an item back costs you nothing."),
    (_POLICY, "You pay for sending the item back."),
    (_POLICY, "Gift wrapping is available at checkout."),
    (_POLICY, "Refunds can take a week or so."),
    ("Yes.", "No."),
    ("wifi: yes, parking: no, price: €12.50.", "The café has Wi-Fi and charges €12.50."),
    # Far enough apart to reach the shared rows of the position table.
    (_POLICY + _FILLER, "Returns are accepted within 30 days."),
    (_POLICY + _FILLER, "Returns are never accepted."),
)


def main() -> None:
    torch.set_grad_enabled(False)
    source = {"pretrained_model_name_or_path": hub.REPOSITORY, "revision": hub.REVISION}
    tokenizer = AutoTokenizer.from_pretrained(**source)
    model = AutoModelForSequenceClassification.from_pretrained(**source, dtype=torch.float32)

    def logits() -> list[list[float]]:
        outputs = (model(**tokenizer(*pair, return_tensors="pt")).logits[0] for pair in _PAIRS)
        return [[round(value, 3) for value in output.tolist()] for output in outputs]

    original, adapter = logits(), load_file(hub.ADAPTER)
    for name, weight in model.named_parameters():
        if f"{name}.up" in adapter:
            weight += adapter[f"{name}.up"].float() @ adapter[f"{name}.down"].float()
    rows = [
        json.dumps({"premise": premise, "claim": claim, "original": before, "tuned": after})
        for (premise, claim), before, after in zip(_PAIRS, original, logits(), strict=True)
    ]
    TARGET.write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main()
