"""The native code that all kernels share: it reads arrays, finds a plan, and runs the tiles on threads."""
