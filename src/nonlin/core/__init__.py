"""The public `Activation` classes, the decorators that create them, the catalog's registry, and serialization."""
