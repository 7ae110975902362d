"""A training step's memory and time, before and after `nonlin.torch.fuse`, and beside other memory-saving methods.

python -m benchmarks.training [CASE ...]     downloads models from Hugging Face
"""

import argparse
import copy
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import nonlin as nl
import nonlin.torch as nlt
from benchmarks.timing import KEEPING_ALLOCATOR

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ("smol", "smol-bfloat16", "smol-autocast", "qwen3", "distilgpt2", "vit", "head", "head-half-ignored")
METHODS = ("stock", "nonlin", "compiled", "nonlin-compiled", "checkpointing", "chunked")
RETURNING_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "131072"}  # freed blocks are unmapped at once
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHUNKED = nn.LinearCrossEntropyOptions()
Step = Callable[[], torch.Tensor]


def load_model(case: str, layers: int | None) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """Return a model, and a batch of about 1,000 tokens."""
    torch.manual_seed(0)
    depth = {"num_hidden_layers": layers} if layers else {}
    if case == "vit":
        model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", **depth)
        return model, {"pixel_values": torch.randn(5, 3, 224, 224), "labels": torch.arange(5)}
    if case == "qwen3":
        sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
        config = transformers.Qwen3Config(**sizes, head_dim=64, num_hidden_layers=layers or 8, tie_word_embeddings=True)
        model = transformers.Qwen3ForCausalLM(config)
    else:
        name = SMOL if "smol" in case else "distilbert/distilgpt2"
        dtype = torch.bfloat16 if "bfloat16" in case else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **depth)
    model.config.use_cache = False
    tokens = torch.randint(model.config.vocab_size, (2, 512))
    return model, {"input_ids": tokens, "labels": tokens}


def build_model_steps(case: str, methods: list[str], layers: int | None) -> dict[str, Step]:
    stock, batch = load_model(case, layers)
    stock = stock.to(DEVICE).train()
    batch = {name: x.to(DEVICE) for name, x in batch.items()}
    for weight in stock.parameters():
        weight.grad = torch.zeros_like(weight) + weight.detach() * 0  # reading a weight also makes it resident

    def build_step(method: str) -> Step:
        model = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
        if "nonlin" in method:
            nlt.fuse(model)
        if method == "checkpointing":
            model.gradient_checkpointing_enable()

        def compute_loss() -> torch.Tensor:
            with torch.autocast(DEVICE, torch.bfloat16, enabled="autocast" in case):
                if method != "chunked":
                    return model(**batch).loss
                hidden = model.base_model(batch["input_ids"]).last_hidden_state.flatten(0, 1)
                target = F.pad(batch["labels"][:, 1:], (0, 1), value=-100).flatten()
                return F.linear_cross_entropy(hidden, model.lm_head.weight, target, options=CHUNKED)

        return torch.compile(compute_loss) if "compiled" in method else compute_loss

    return {method: build_step(method) for method in methods if not (case == "vit" and method == "chunked")}


def build_head_steps(case: str, methods: list[str]) -> dict[str, Step]:
    hidden, head = (torch.randn(rows, 576, device=DEVICE).mul_(0.1).requires_grad_() for rows in (4096, 150_000))
    hidden.grad = torch.ones_like(hidden)
    head.grad = torch.ones_like(head)
    target = torch.randint(150_000, (4096,), device=DEVICE)
    if "ignored" in case:
        target[::2] = -100
    steps = {
        "stock": lambda: F.linear_cross_entropy(hidden, head, target),
        "nonlin": lambda: nl.linear_cross_entropy(hidden, head, target),
        "chunked": lambda: F.linear_cross_entropy(hidden, head, target, options=CHUNKED),
    }
    return {method: steps[method] for method in methods if method in steps}


def time_step(step: Step) -> float:
    start = time.perf_counter()
    step().backward()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_peak_memory(step: Step) -> float:
    """Return the peak memory during a step, minus the memory before it, in MiB."""
    nl.release_memory()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        time_step(step)
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before = _read_process_status("VmRSS")
    time_step(step)
    return (_read_process_status("VmHWM") - before) / 1024


def _read_process_status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(case: str, metric: str, arguments: argparse.Namespace) -> dict[str, float]:
    steps = (
        build_head_steps(case, arguments.methods)
        if "head" in case
        else build_model_steps(case, arguments.methods, arguments.layers)
    )
    for step in steps.values():
        time_step(step)  # warm-up, which compiles the kernels
    if metric == "memory":
        return {method: measure_peak_memory(step) for method, step in steps.items()}
    rounds = [{method: time_step(step) for method, step in steps.items()} for _ in range(arguments.rounds)]
    return {method: statistics.median(times[method] for times in rounds) for method in steps}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE", help=f"default: {', '.join(CASES)}")
    parser.add_argument(
        "--ways", dest="methods", nargs="+", default=METHODS, choices=METHODS, help="the first is the baseline"
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="steps to time for each (default: 3)")
    parser.add_argument("--layers", type=int, metavar="N", help="keep only N layers, to compile faster")
    parser.add_argument("--only", choices=["memory", "time"], help="measure just this")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(arguments.child, arguments.only, arguments)))
        return
    for case in arguments.cases:
        for metric, allocator, unit in (("memory", RETURNING_ALLOCATOR, "MiB"), ("time", KEEPING_ALLOCATOR, "s")):
            if arguments.only in (None, metric):  # an allocator is chosen when a process starts
                command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", metric, "--child", case]
                process = subprocess.run(command, env=os.environ | allocator, capture_output=True, text=True)
                if process.returncode:
                    sys.exit(process.stderr)
                measurements = json.loads(process.stdout.splitlines()[-1])
                baseline = next(iter(measurements.values()))
                print(
                    f"{case}, {metric}:",
                    ", ".join(
                        f"{method} {value:.4g} {unit} ({baseline / value:.2f}x)"
                        for method, value in measurements.items()
                    ),
                    flush=True,
                )


if __name__ == "__main__":
    main()
