"""Fine-tune a language model in about half the memory: python examples/finetune.py. It downloads 270 MB."""

import pydoc_data.topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nonlin.torch as nlt

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def finetune(fuse: bool = True, dtype: torch.dtype = torch.float32, step_count: int = 50, sequence_length: int = 64):
    """Train on Python's reference manual, and yield the loss of each step."""
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=dtype).train()
    if fuse:
        nlt.fuse(model)  # the only line that differs from ordinary fine-tuning
    text = pydoc_data.topics.topics["compound"][: 8 * step_count * sequence_length]
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for batch in tokens.split(sequence_length, dim=1)[:step_count]:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    for step, loss in enumerate(finetune(), 1):
        print(f"step {step}: loss {loss:.3f}")
