"""The backends, which run a `KernelSpec` on arrays. They know no activation by name, and no container type."""
