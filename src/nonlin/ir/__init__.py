"""The intermediate representation: expression graphs, autodiff, rewrites, and lowering to backend operations."""
