"""`diagnose` and `watch` for a `torch.nn.Module`. Both trace the operations of a pass and leave the model unchanged."""
