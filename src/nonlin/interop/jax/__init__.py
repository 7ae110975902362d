"""JAX arrays, and nonlin's CPU kernels as custom calls in the programs that XLA compiles."""
