"""Functions that take in a matrix product, so that its large result need never exist whole."""
