"""Pretrained models before and after `nonlin.torch.patch`: outputs, bytes saved for backward, and a training step.

python -m benchmarks.models [MODEL ...]     downloads the models from Hugging Face
"""

import argparse
import copy
import itertools
import statistics
import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import nonlin.torch as nlt
from benchmarks.timing import format_time

MODELS = ("distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2", "relu-network")


class LoadedModel(NamedTuple):
    model: nn.Module
    output: Callable[[nn.Module], Tensor]


def load_model(name: str, rows: int = 4, tokens: int = 128) -> LoadedModel:
    """Return a model without its task head or dropout, and a function that runs it on a fixed batch."""
    torch.manual_seed(0)
    if name == "relu-network":
        layers = [layer for _ in range(6) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
        x = torch.randn(rows * tokens, 1024)
        return LoadedModel(nn.Sequential(*layers, nn.Linear(1024, 10)), lambda model: model(x))

    from transformers import AutoModel

    pretrained = AutoModel.from_pretrained(name).eval()
    ids = torch.randint(1000, pretrained.config.vocab_size, (rows, tokens))
    return LoadedModel(pretrained, lambda model: model(ids).last_hidden_state)


def build_patched_copy(model: nn.Module) -> nn.Module:
    """Return a patched copy that shares the weights, so that their placement in memory favors neither model."""
    patched_model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    if not nlt.patch(patched_model):
        raise ValueError("the model has no activation to patch")
    return patched_model


def count_saved_bytes(model: nn.Module, output: Callable[[nn.Module], Tensor]) -> int:
    """Return the bytes that autograd saves in a forward pass, counting each storage once and no weights."""
    storages = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        output(model)
    weights = {t.untyped_storage().data_ptr() for t in itertools.chain(model.parameters(), model.buffers())}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def time_training_steps(models: list[nn.Module], output: Callable[[nn.Module], Tensor], rounds: int) -> list[float]:
    """Return each model's median seconds for a forward and backward pass. Their order alternates."""

    def run_step(model: nn.Module) -> None:
        model.zero_grad()
        output(model).square().mean().backward()

    times: dict[nn.Module, list[float]] = {model: [] for model in models}
    for round_index in range(rounds + 1):
        for model in models[:: -1 if round_index % 2 else 1]:
            times[model].append(timeit.timeit(lambda model=model: run_step(model), number=1))
    return [statistics.median(seconds[1:]) for seconds in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=10, metavar="N", help="steps to time for each (default: 10)")
    arguments = parser.parse_args()
    for name in arguments.models:
        model, output = load_model(name)
        pair = [model, build_patched_copy(model)]
        with torch.no_grad():
            difference = (output(pair[0]) - output(pair[1])).abs().max()
        before, after = (count_saved_bytes(variant, output) / 2**20 for variant in pair)
        stock_seconds, patched_seconds = time_training_steps(pair, output, arguments.rounds)
        print(name)
        print(f"  largest difference in the output  {difference:.1e}")
        print(f"  saved for backward                {before:.1f} -> {after:.1f} MiB ({after / before - 1:+.1%})")
        times = f"{format_time(stock_seconds)} -> {format_time(patched_seconds)}"
        print(f"  forward and backward              {times} ({stock_seconds / patched_seconds:.2f}x)")


if __name__ == "__main__":
    main()
