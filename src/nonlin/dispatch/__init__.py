"""From a public call to its result: argument binding, the choice of array adapter, and the native dispatch cache."""
