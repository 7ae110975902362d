"""Conversions between the bits that an array stores and the floats that a kernel computes with."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from nonlin.backends.cpu.codegen.llvm_ir import F32, I32, Type, Value
from nonlin.backends.cpu.codegen.target import Target
from nonlin.kernels.dtypes import DType

# A pseudo-dtype for booleans that are packed as sign bits, which a blend instruction can select by directly.
MASK_DTYPE = np.dtype("V1")

_FPCLASS_SUBNORMAL = 0x20  # a category of x86's vfpclass instruction
_FLOAT16_REBIAS = (127 - 15) << 23  # the difference between the exponent biases, in a float32's exponent field
_FLOAT16_DROPPED_BITS = 23 - 10  # of a float32's significand
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_NAN = 0x7E00
_BFLOAT16_NAN = 0x7FC0


def get_storage_type(dtype: DType) -> Type:
    """Return the integer type with the width of `dtype`."""
    return Type(f"i{8 * dtype.itemsize}")


def _widen_float16(bits: Value) -> Value:
    """Convert float16 bits, zero-extended to i32, to float32 without the hardware's conversion."""
    magnitude = (bits & 0x7FFF) << _FLOAT16_DROPPED_BITS
    sign = (bits & 0x8000) << 16
    normal = magnitude + _FLOAT16_REBIAS
    subnormal = ((normal + (1 << 23)).as_float() - 2.0**-14).as_bits()
    finite = (magnitude < (1 << 23)).select(subnormal, normal)
    is_nonfinite = magnitude >= (31 << 23)
    return (is_nonfinite.select(normal + _FLOAT16_REBIAS, finite) | sign).as_float()


def _round_off_bits(bits: Value, bit_count: int) -> Value:
    """Shift right by `bit_count`, rounding to nearest with ties to even."""
    is_odd = (bits >> bit_count) & 1
    return (bits + (is_odd + ((1 << (bit_count - 1)) - 1))) >> bit_count


def _narrow_to_float16(x: Value) -> Value:
    """Round float32 to float16 bits, in an i32, without the hardware's conversion."""
    magnitude = x.as_bits() & 0x7FFFFFFF
    subnormal = (magnitude.as_float() + 0.5).as_bits() - (126 << 23)
    is_subnormal = magnitude < (113 << 23)
    normal = _round_off_bits(magnitude - _FLOAT16_REBIAS, _FLOAT16_DROPPED_BITS).min(_FLOAT16_INFINITY)
    rounded = is_subnormal.select(subnormal, normal)
    unsigned = (x != x).select(_FLOAT16_NAN, rounded)
    return unsigned | ((x.as_bits() >> 16) & 0x8000)


def _narrow_to_bfloat16(x: Value) -> Value:
    return (x != x).select(_BFLOAT16_NAN, _round_off_bits(x.as_bits(), 16)).resize(x.type.with_scalar("i16"))


def decode(target: Target, bits: Value, dtype: DType, working_type: Type) -> Value:
    """Convert the stored `bits` of a scalar or a vector of `dtype` to floats of `working_type`."""
    if not dtype.isnative:
        bits = bits.call_intrinsic("bswap")
    float_type = bits.type.with_scalar(working_type.scalar)
    int_type = bits.type.with_scalar(f"i{float_type.bits}")
    int32_type = bits.type.with_scalar("i32")
    if dtype == MASK_DTYPE:
        sign_bit = -(2 ** (float_type.bits - 1))
        return ((bits.resize(int_type) * -1) & sign_bit).as_float()
    if dtype.kind == "b":
        return (bits.resize(int_type) != 0).select(bits.fn.to_value(1, float_type), 0)
    if dtype.kind in "iu":
        opcode = "sitofp" if dtype.kind == "i" else "uitofp"
        if dtype.itemsize != 8:
            return bits.cast(opcode, float_type)
        # AVX2 cannot convert 64-bit integers, so convert the two halves. 1075 << 52 is the bit pattern of 2.0**52.
        high = (bits >> 32).resize(int32_type).cast(opcode, bits.type.with_scalar("double"))
        low = ((bits & 0xFFFFFFFF) | (1075 << 52)).as_float() - 2.0**52
        return (high * 2.0**32 + low).resize(float_type)
    if dtype.name == "bfloat16":
        return (bits.resize(int32_type) << 16).as_float().resize(float_type)
    if dtype.itemsize == 2 and not target.has_float16_conversion:
        return _widen_float16(bits.resize(int32_type)).resize(float_type)
    return bits.as_float().resize(float_type)


def encode(target: Target, x: Value, dtype: DType) -> Value:
    """Round `x` to the floating-point `dtype`, and return the bits to store."""
    storage_type = x.type.with_scalar(get_storage_type(dtype).scalar)
    x = x.resize(x.type.with_scalar("double" if dtype.itemsize == 8 else "float"))
    if dtype.name == "bfloat16":
        bits = _narrow_to_bfloat16(x)
    elif dtype.itemsize != 2:
        bits = x.as_bits()
    elif target.has_float16_conversion:
        bits = x.resize(x.type.with_scalar("half")).as_bits()
    else:
        bits = _narrow_to_float16(x).resize(storage_type)
    return bits if dtype.isnative else bits.call_intrinsic("bswap")


def encode_vectors(target: Target, vectors: Sequence[Value], dtype: DType) -> list[Value]:
    """Encode several vectors, with AVX-512's bfloat16 conversion if it applies.

    That instruction flushes subnormal numbers to 0. If there are any, one branch converts all vectors in software.
    """
    fn = vectors[0].fn
    vector_type = F32.with_lanes(16)
    is_bfloat16 = dtype.name == "bfloat16" and dtype.isnative
    if not (is_bfloat16 and target.has_feature("avx512bf16") and vectors[0].type == vector_type):
        return [encode(target, x, dtype) for x in vectors]
    results = []
    for x in vectors:
        rounded = fn.call(vector_type.with_scalar("bfloat"), "llvm.x86.avx512bf16.cvtneps2bf16.512", x)
        results.append(fn.create_variable(rounded.cast("bitcast", vector_type.with_scalar("i16"))))
    category = fn.to_value(_FPCLASS_SUBNORMAL, I32)
    is_subnormal = (
        fn.call(vector_type.with_scalar("i1"), "llvm.x86.avx512.fpclass.ps.512", x, category) for x in vectors
    )
    with fn.emit_unlikely_if(reduce(operator.or_, is_subnormal).reduce_any()):
        for result, x in zip(results, vectors, strict=True):
            result.set(_narrow_to_bfloat16(x))
    return [result.get() for result in results]
