"""Train the low-rank adapter: one pass over the examples, about 75 minutes on one core.

    python -m training.local.tune DATA_DIR

An interrupted run resumes from its work folder. Delete that folder to start anew.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from random import Random

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from rag_guard.scorers.local import hub
from training.local.examples import training_pairs
from training.local.network import Network
from training.local.pair import Pair

SEED = 0
_RATE = 8e-4
_WARM_UP = 25
_COOL_DOWN = 250
_PART = 4
_PARTS_A_STEP = 4
_LONGEST = 256
_SAVE_EVERY = 25

Part = list[tuple[list[int], tuple[bool, bool, bool]]]


def parts(pairs: Sequence[Pair], random: Random) -> list[Part]:
    """Small batches of like length. A step takes several, so it still mixes the sources."""
    tokenizer = Tokenizer.from_file(str(hub.download("tokenizer.json")))
    tokenizer.no_padding()
    encoded = [(tokenizer.encode(pair.premise, pair.claim).ids, pair.label.value) for pair in pairs]
    ordered = sorted((e for e in encoded if len(e[0]) <= _LONGEST), key=lambda e: len(e[0]))
    found = [ordered[start : start + _PART] for start in range(0, len(ordered), _PART)]
    random.shuffle(found)
    return found


def loss(network: Network, part: Part) -> torch.Tensor:
    """Minus the log of the chance given to the right labels together."""
    chances = network([ids for ids, _ in part]).log_softmax(-1)
    right = torch.tensor([label for _, label in part])
    return -chances.masked_fill(~right, -torch.inf).logsumexp(-1).mean()


def save(network: Network, sample: Sequence[Part], target: Path) -> None:
    """Write the adapter, with the sizes of the inputs that quantisation must allow for."""
    network.input_sizes = {}
    with torch.no_grad():
        for part in sample:
            network([ids for ids, _ in part])
    sizes = {f"{module}.input_size": size for module, size in network.input_sizes.items()}
    network.input_sizes = None
    tensors = network.adapter | sizes
    save_file({name: tensor.detach().half() for name, tensor in tensors.items()}, target)


def train(network: Network, batches: Sequence[Part], state_file: Path) -> None:
    """Learn from `batches`, from where `state_file` says that an earlier run stopped."""
    steps = len(batches) // _PARTS_A_STEP
    optimiser = torch.optim.AdamW(network.adapter.values(), _RATE, betas=(0.9, 0.98), fused=True)
    done, total = 0, 0.0
    if state_file.exists():
        state = torch.load(state_file)
        done = state["step"]
        optimiser.load_state_dict(state["optimiser"])
        for name, tensor in network.adapter.items():
            tensor.data.copy_(state["adapter"][name])
    for step in range(done + 1, steps + 1):
        rate = _RATE * min(step / _WARM_UP, 1, (steps + 1 - step) / _COOL_DOWN)
        optimiser.param_groups[0]["lr"] = rate
        for part in batches[(step - 1) * _PARTS_A_STEP : step * _PARTS_A_STEP]:
            value = loss(network, part) / _PARTS_A_STEP
            torch.autograd.backward(value)
            total += value.item()
        torch.nn.utils.clip_grad_norm_(network.adapter.values(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        if step % _SAVE_EVERY == 0:
            print(f"step {step} of {steps}: loss {total / _SAVE_EVERY:.3f}", file=sys.stderr)
            total = 0.0
            state = {"step": step, "adapter": network.adapter, "optimiser": optimiser.state_dict()}
            _keep(state, state_file)


def _keep(state: object, target: Path) -> None:
    partial = target.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--to", type=Path, default=hub.ADAPTER)
    parser.add_argument("--work", type=Path, default=Path("build/local/tune"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    arguments.work.mkdir(parents=True, exist_ok=True)
    examples = arguments.work / "examples.pt"
    if not examples.exists():
        random = Random(SEED)
        _keep(parts(training_pairs(arguments.data_dir, random), random), examples)
    batches = torch.load(examples)
    network = Network(hub.download(hub.CHECKPOINT))
    network.add_adapter()
    train(network, batches, arguments.work / "state.pt")
    save(network, batches[:32], arguments.to)


if __name__ == "__main__":
    main()
