"""`fuse`: the same loss and gradients from a model, with far less saved for the backward pass."""
