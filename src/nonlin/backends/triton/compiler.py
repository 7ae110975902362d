"""Compilation and loading of a generated kernel."""

import hashlib
import linecache
from collections.abc import Callable
from typing import Protocol, cast

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra import libdevice

from nonlin.backends.triton.codegen import KERNEL_NAME, KernelSource

# Formulas specify their own fused multiply-adds, and they rely on subnormal numbers.
_COMPILE_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "num_stages": 1}


class LoadedKernel(Protocol):
    """A compiled or interpreted kernel, which is launched as `kernel[grid](*arguments)`."""

    def __getitem__(self, grid: tuple[int, int, int], /) -> Callable[..., None]: ...


class TritonKernel:
    """A kernel's source, and its binary for each device. It keeps no reference to the formula."""

    def __init__(self, source: KernelSource) -> None:
        self.text = source.text
        self.signature = source.signature
        self.aligned_parameters = source.aligned_parameters
        self.warps = source.tile.warps
        self._loaded: dict[int | None, LoadedKernel] = {}

    def _define_function(self, **global_names: object) -> Callable[..., None]:
        # Triton reads a function's source through `inspect`, which looks it up in `linecache`.
        path = f"<nonlin {hashlib.sha256(self.text.encode()).hexdigest()[:16]}>"
        linecache.cache[path] = (len(self.text), None, self.text.splitlines(keepends=True), path)
        namespace = {"__name__": __name__, **global_names}
        exec(compile(self.text, path, "exec", dont_inherit=True), namespace)
        return cast(Callable[..., None], namespace[KERNEL_NAME])

    def compile(self, target: GPUTarget | None = None) -> CompiledKernel:
        """Compile for `target`, or for the current device. Triton caches the binary on disk."""
        function = triton.JITFunction(self._define_function(tl=tl, libdevice=libdevice))
        attributes = {(index,): [["tt.divisibility", 16]] for index in self.aligned_parameters}
        source = ASTSource(function, self.signature, attrs=attributes)
        return triton.compile(source, target=target, options=_COMPILE_OPTIONS | {"num_warps": self.warps})

    def load(self, device_index: int | None) -> LoadedKernel:
        """Return the kernel for GPU `device_index`, which must be current, or for the interpreter if it is None."""
        if device_index not in self._loaded:
            if device_index is None:
                from nonlin.backends.triton.interpreter import INTERPRETER_GLOBALS, InterpretedKernel

                self._loaded[device_index] = InterpretedKernel(self._define_function(**INTERPRETER_GLOBALS))
            else:
                # Never replace an entry: another thread may already have launched the binary that it compiled.
                self._loaded.setdefault(device_index, self.compile())
        return self._loaded[device_index]
