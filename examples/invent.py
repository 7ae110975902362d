"""Define an activation with a learned parameter, check its accuracy, patch it into a model and train it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import nonlin as nl
import nonlin.torch as nlt
from nonlin import ops


@nl.activation(domain=["sharpness > 0"])
def soft_knee(x, sharpness=1.0):
    # The textbook formula, which would overflow as written. nonlin rewrites it into a stable form.
    return ops.log(1 + ops.exp(sharpness * x)) / sharpness * ops.tanh(ops.exp(x))


report = nl.check(soft_knee)
print(report)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
patched_names = nlt.patch(model, {"relu": nlt.Activation(soft_knee, learn=["sharpness"])})

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
is_test = torch.arange(len(labels)) % 5 == 0
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)  # Create it after patching, to include the new parameters.
for _ in range(150):
    optimizer.zero_grad()
    nl.cross_entropy(model(pixels[~is_test]), labels[~is_test]).backward()
    optimizer.step()

accuracy = (model(pixels).argmax(-1) == labels)[is_test].float().mean().item()
learned = {name: round(model.get_submodule(name).sharpness.item(), 3) for name in patched_names}
print(f"Test accuracy: {accuracy:.1%}. Each layer's sharpness: {learned}")
