"""A kernel lives as long as an executable that calls it, and no executable holds an address."""

import gc
import pickle
import weakref

import jax
import numpy as np
from jax.experimental import serialize_executable
from numpy.testing import assert_allclose

import nonlin as nl
from nonlin import ops
from nonlin.interop.jax import ffi
from tests.support import run_python, sample_normal

X = sample_normal(100, 130, dtype=np.float32)


def collect_garbage():
    jax.clear_caches()
    for _ in range(3):
        gc.collect()


def test_job_lives_exactly_as_long_as_its_executable():
    initial_digests = set(ffi._jobs)
    activation = nl.activation(lambda x: ops.sin(x) * ops.exp(-0.37 * x * x))
    operation = weakref.ref(activation.operation)
    lowered = jax.jit(activation).lower(X)
    collect_garbage()
    executable = lowered.compile().runtime_executable()  # XLA's object, with none of JAX's Python wrappers
    (digest,) = set(ffi._jobs) - initial_digests
    del activation, lowered
    collect_garbage()
    assert operation() is None
    assert digest in ffi._jobs
    ((result,),) = executable.execute_sharded([jax.device_put(X)]).disassemble_into_single_device_arrays()
    assert_allclose(result, np.sin(X) * np.exp(-0.37 * X * X), atol=1e-6)
    del executable, result
    collect_garbage()
    assert digest not in ffi._jobs


def test_other_process_rejects_serialized_executable_and_reuses_persistent_cache(tmp_path):
    program = f"""
        import pathlib, pickle, jax, numpy as np, nonlin as nl
        from jax.experimental import serialize_executable
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        x = np.linspace(-3, 3, 13000, dtype="f4").reshape(100, 130)
        np.testing.assert_allclose(jax.jit(nl.tanh)(x), np.tanh(x), atol=1e-6)
        print(any(event.endswith("cache_hits") for event in events))
        try:
            serialize_executable.deserialize_and_load(*pickle.loads(pathlib.Path(r"{tmp_path}/gelu").read_bytes()))
        except jax.errors.JaxRuntimeError as error:
            print("not in this process" in str(error))
    """
    compiled = jax.jit(nl.gelu).lower(X).compile()
    serialized = serialize_executable.serialize(compiled)
    assert_allclose(serialize_executable.deserialize_and_load(*serialized)(X), jax.nn.gelu(X, False), atol=1e-6)
    (tmp_path / "gelu").write_bytes(pickle.dumps(serialized))
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert run_python(program, **cache).split() == ["False", "True"]
    assert run_python(program, **cache).split() == ["True", "True"]
