"""PyTorch tensors: nonlin's kernels where the tensor's memory is accessible, and PyTorch operators elsewhere."""
