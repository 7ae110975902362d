"""Code generation: a small builder for LLVM IR, and the kernels that are written with it."""
