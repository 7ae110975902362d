"""`plot`, and the figure style that the other plots share."""

from nonlin.plotting.activations import plot

__all__ = ["plot"]
