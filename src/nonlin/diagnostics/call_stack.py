"""Finding the running part of a model from the call stack. A hook would slow the model, and be copied with it."""

import sys
from collections.abc import Container
from types import FrameType
from typing import Any


def find_innermost_caller(object_ids: Container[int]) -> Any:
    """Return `self` of this thread's innermost method call for which `id(self)` is in `object_ids`, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            instance = frame.f_locals.get("self")
            if id(instance) in object_ids:
                return instance
        frame = frame.f_back
    return None
