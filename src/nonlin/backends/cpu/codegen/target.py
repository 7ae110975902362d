"""The target processor, and the compilation of LLVM IR to machine code."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import weakref
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from nonlin.backends.cpu.codegen.llvm_ir import Module
from nonlin.fork_safety import compile_lock

# The assembly for this function shows a target's vector width, and whether it converts float16 in hardware.
_PROBE_IR = """
define <16 x float> @probe(ptr %p) {
  %halves = load <16 x half>, ptr %p
  %floats = fpext <16 x half> %halves to <16 x float>
  %sums = fadd <16 x float> %floats, %floats
  ret <16 x float> %sums
}"""

_CHECK_CPU_NAME_SCRIPT = """
import sys, llvmlite.binding as llvm
llvm.initialize_native_target()
llvm.Target.from_default_triple().create_target_machine(sys.argv[1])
"""


@dataclass(frozen=True)
class Target:
    """A processor to compile for."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    # LLVM's software conversion of float16 calls a symbol that a Python process may lack.
    has_float16_conversion: bool

    @property
    def register_constraint(self) -> str:
        """The inline assembly constraint for an x86 vector register. Other targets have enough registers to omit it."""
        if not self.triple.startswith("x86"):
            return ""
        return "v" if self.vector_bytes == 64 else "x"

    def has_feature(self, feature: str) -> bool:
        """Return whether the processor reports `feature`. A target from `from_name` has none, so its IR is portable."""
        return f"+{feature}" in self.features.split(",")

    @classmethod
    def from_name(cls, cpu: str, triple: str | None = None) -> Target:
        """Return the target with the LLVM name `cpu`, inferring its capabilities from the assembly of a probe."""
        triple = triple or llvm.get_process_triple()
        with compile_lock:
            assembly = _get_target_machine(triple, cpu, "").emit_assembly(llvm.parse_assembly(_PROBE_IR))
        vector_bytes = _choose_vector_bytes(has_avx512="zmm" in assembly, has_avx="ymm" in assembly)
        return cls(triple, cpu, "", vector_bytes, has_float16_conversion="__extend" not in assembly)

    def optimize(self, module: Module | str) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
        """Parse, verify and optimize `module`. The caller must hold `compile_lock`."""
        machine = _get_target_machine(self.triple, self.cpu, self.features)
        parsed = llvm.parse_assembly(str(module), llvm.create_context())
        parsed.triple = self.triple
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        _get_pass_manager().run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine, parsed

    def emit_assembly(self, module: Module) -> str:
        with compile_lock:
            machine, parsed = self.optimize(module)
            return str(machine.emit_assembly(parsed))


def _choose_vector_bytes(has_avx512: bool, has_avx: bool) -> int:
    if has_avx512:
        return 64
    return 32 if has_avx else 16


@cache  # llvmlite never frees a pass manager
def _get_pass_manager() -> llvm.ModulePassManager:
    """Return a minimal pipeline: the IR is already vectorized, so the standard one would only add compile time."""
    pass_manager = llvm.create_new_module_pass_manager()
    pass_manager.add_sroa_pass()
    pass_manager.add_simplify_cfg_pass()
    pass_manager.add_loop_rotate_pass()
    return pass_manager


@cache
def _load_llvm_target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


@cache  # a target machine retains almost a megabyte after its first compilation
def _get_target_machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    return _load_llvm_target(triple).create_target_machine(cpu, features, opt=2, jit=True)


@cache
def get_host_target() -> Target:
    """Return the target for this machine, or for the processor that NONLIN_CPU names."""
    host = _detect_host()
    cpu = os.environ.get("NONLIN_CPU")
    if not cpu:
        return host
    if not _is_known_cpu(cpu):
        raise ValueError(f"NONLIN_CPU={cpu} is not a processor that LLVM recognizes for {host.triple}")
    target = Target.from_name(cpu, host.triple)
    if target.vector_bytes > host.vector_bytes:
        raise ValueError(
            f"NONLIN_CPU={cpu} requires {8 * target.vector_bytes}-bit vectors, "
            f"but this machine supports only {8 * host.vector_bytes} bits"
        )
    return target


def _detect_host() -> Target:
    with compile_lock:
        triple = llvm.get_process_triple()
        cpu = llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features()
    vector_bytes = _choose_vector_bytes(has_avx512=bool(features.get("avx512f")), has_avx=bool(features.get("avx")))
    has_float16_conversion = bool(features.get("f16c")) or triple.startswith(("aarch64", "arm64"))
    return Target(triple, cpu, features.flatten(), vector_bytes, has_float16_conversion)


def _is_known_cpu(cpu: str) -> bool:
    """Check the name in a subprocess, because LLVM aborts the process on an unknown one."""
    process = subprocess.run([sys.executable, "-c", _CHECK_CPU_NAME_SCRIPT, cpu], capture_output=True)
    return b"not a recognized" not in process.stderr


class MachineCode:
    """A compiled module. Its memory is freed with the last reference to it, unless it is `immortal`."""

    def __init__(self, module: Module, immortal: bool = False) -> None:
        ir_text = str(module)
        target = get_host_target()
        with compile_lock:  # LLVM's temporary objects are destroyed inside this call, while the lock blocks a fork
            self._engine = _compile_and_link(ir_text, target)
        if immortal:  # other threads may run the code even during interpreter shutdown
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        finalizer = weakref.finalize(self, _close_engine, self._engine)
        finalizer.atexit = False

    def get_address(self, function_name: str) -> int:
        with compile_lock:
            return int(self._engine.get_function_address(function_name))


def compile_object(ir_text: str, target: Target) -> bytes:
    """Compile the LLVM IR in `ir_text` to an object file."""
    machine, parsed = target.optimize(ir_text)
    return bytes(machine.emit_object(parsed))


def _compile_and_link(ir_text: str, target: Target) -> llvm.ExecutionEngine:
    machine = _load_llvm_target(target.triple).create_target_machine(jit=True)  # the engine takes ownership of it
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(compile_object(ir_text, target)))
    return engine


_engines_to_close: list[llvm.ExecutionEngine] = []


def _close_engine(engine: llvm.ExecutionEngine) -> None:
    """Close `engine` if `compile_lock` is free, and otherwise leave it to a later call.

    The garbage collector calls this at any point in any thread, so waiting for the lock could deadlock.
    """
    _engines_to_close.append(engine)
    if compile_lock.acquire(blocking=False):
        try:
            while _engines_to_close:
                _engines_to_close.pop().close()
        finally:
            compile_lock.release()
