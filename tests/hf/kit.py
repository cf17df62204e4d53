"""Tiny models of real architectures. Those of `rigged` obey a few words; the others are seeded."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

THREE_WAY = ("entailment", "neutral", "contradiction")
TEXTS = [
    "The museum opens at nine on weekdays, and at ten on Sundays.",
    "Tickets cost twelve euros. Children under six go free.",
    "Das Café im Hof schließt um fünf. 博物馆周一闭馆。",
]
_SPECIAL = {"pad": "[PAD]", "cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]"}
_SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
_PLAIN, _CONFIRMED, _DENIED, _ZEBRA = range(0, 8, 2)
_SAYS = {"entailment": _CONFIRMED, "supported": _CONFIRMED, "contradiction": _DENIED}


def rigged(folder, labels=THREE_WAY, *, by_token=False, window=128, sure=8.0):
    """A BERT that finds support where it reads "confirmed", and else a contradiction at "denied".

    By token, it finds "zebra" unsupported, unless it reads "confirmed".
    """
    words = [*_SPECIAL.values(), "confirmed", "denied", "zebra"]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=2,
        max_position_embeddings=window,
        id2label=dict(enumerate(labels)),
    )
    kind = "Token" if by_token else "Sequence"
    model = getattr(transformers, f"BertFor{kind}Classification")(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(name.endswith("LayerNorm.weight"))
    # Each kind of word has two dimensions, which layer norm brings to 2 and -2.
    for row, dimension in enumerate([_PLAIN] * len(_SPECIAL) + [_CONFIRMED, _DENIED, _ZEBRA]):
        table = model.bert.embeddings.word_embeddings.weight
        table[row, dimension : dimension + 2] = torch.tensor([1, -1])
    attention = model.bert.encoder.layer[0].attention
    attention.self.query.bias[0] = 1
    attention.self.key.weight[0, [_CONFIRMED, _DENIED]] = torch.tensor([60.0, 30.0])
    attention.self.value.weight.copy_(torch.diag(torch.tensor([0, 0, 1, 1, 1, 1, 0, 0.0])))
    attention.output.dense.weight.copy_(100 * torch.eye(8))
    if by_token:
        bad = int(labels[0] != "hallucinated")
        model.classifier.weight[bad, _ZEBRA], model.classifier.bias[bad] = sure, -sure
    else:
        model.bert.pooler.dense.weight.copy_(torch.eye(8))
        for row, label in enumerate(labels):
            model.classifier.weight[row, _SAYS.get(label.lower(), _PLAIN)] = sure
    return _saved(folder, model, backend, ["input_ids", "token_type_ids", "attention_mask"])


def seeded(folder, architecture, labels=None, window=512):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(_SPECIAL.values())
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(TEXTS, trainer)
    kind = getattr(transformers, architecture)
    config = kind.config_class(
        vocab_size=backend.get_vocab_size(),
        hidden_size=16,
        pooler_hidden_size=16,
        max_position_embeddings=window,
        **_SMALL,
        **{f"{name}_token_id": n for n, name in enumerate(("pad", "cls", "sep"))},
        bos_token_id=1,
        eos_token_id=2,
        **({"id2label": dict(enumerate(labels))} if labels else {}),
    )
    torch.manual_seed(0)
    model = kind(config).requires_grad_(False)
    for weight in model.parameters():  # At the usual scale, the input would hardly matter.
        if weight.dim() > 1:
            weight.normal_(std=0.4)
    typed = ["token_type_ids"] * architecture.startswith("Bert")
    return _saved(folder, model, backend, ["input_ids", *typed, "attention_mask"])


def _saved(folder, model, backend, inputs):
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 1), ("[SEP]", 2)],
    )
    special = {f"{name}_token": token for name, token in _SPECIAL.items()}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="[SEP]", model_input_names=inputs, **special
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder
