"""The CPU backend: kernels that LLVM compiles. Only `threads` and `memory_pool` can be imported without LLVM."""
