"""How OpenCL, CUDA and HIP differ from each other, for the C printer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Dialect(NamedTuple):
    """Its templates are filled by `str.format`. Only OpenCL has arithmetic on vectors."""

    name: str
    preamble: str  # Once for each source file.
    types: Mapping[str, str]
    kernel: str
    pointer: str
    shared: str
    operations: Mapping[str, str]


_INTEGERS = {"int8": "char", "int16": "short", "int32": "int", "int64": "long"}
_COMMON = {"bool": "bool", "float32": "float", "float64": "double"}

OPENCL = Dialect(
    "opencl",
    preamble="""\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
""",
    types=_COMMON | _INTEGERS | {f"u{name}": f"u{spelling}" for name, spelling in _INTEGERS.items()},
    kernel="__kernel __attribute__((reqd_work_group_size({group}, 1, 1))) void {name}",
    pointer="__global {type} *restrict",
    shared="__local",
    operations={
        "group": "get_group_id(0)",
        "item": "get_local_id(0)",
        "barrier": "barrier(CLK_LOCAL_MEM_FENCE)",
        "bitcast": "as_{type}({0})",
        "fma": "{0} * {1} + {2}",  # May be fused. OpenCL's `fma()` must be, even in slow emulation.
        "sqrt": "sqrt({0})",
        "absolute": "fabs({0})",
        "multiply_high": "(uint)((ulong){0} * {1} >> 32)",
        "claim": "atomic_cmpxchg({0}, 0, {1}) == 0",
    },
)

_WIDE = _INTEGERS | {"int64": "long long"}
_UNSIGNED = {f"u{name}": f"unsigned {spelling}" for name, spelling in _WIDE.items()}
# CUDA and HIP must be compiled with floating-point contraction off, since only `fma` may be fused.
CUDA = Dialect(
    "cuda",
    preamble="""\
template <class To, class From> __device__ inline To bits(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}
""",
    types=_COMMON | _WIDE | _UNSIGNED | {"int8": "signed char"},
    # Without the 1, ptxas spills a few registers whenever that fits one more work-group on a compute unit.
    kernel='extern "C" __global__ __launch_bounds__({group}, 1) void {name}',
    pointer="{type} *__restrict__",
    shared="__shared__",
    operations={
        "group": "blockIdx.x",
        "item": "threadIdx.x",
        "barrier": "__syncthreads()",
        "bitcast": "bits<{type}>({0})",
        "fma": "fma{f}({0}, {1}, {2})",
        "sqrt": "sqrt{f}({0})",
        "absolute": "fabs{f}({0})",
        "multiply_high": "__umulhi({0}, {1})",
        "claim": "atomicCAS({0}, 0, {1}) == 0",
    },
)

# Compiler builtins and attributes alone, so that it needs no header and no device library.
HIP = CUDA._replace(
    name="hip",
    preamble="",
    kernel='extern "C" __attribute__((global, amdgpu_flat_work_group_size({group}, {group}))) void {name}',
    shared="__attribute__((shared))",
    operations={
        "group": "__builtin_amdgcn_workgroup_id_x()",
        "item": "__builtin_amdgcn_workitem_id_x()",
        "barrier": '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); '
        '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup")',
        "bitcast": "__builtin_bit_cast({type}, {0})",
        "fma": "__builtin_fma{f}({0}, {1}, {2})",
        "sqrt": "__builtin_sqrt{f}({0})",
        "absolute": "__builtin_fabs{f}({0})",
        "multiply_high": "(unsigned)((unsigned long long){0} * {1} >> 32)",
        "claim": "__sync_val_compare_and_swap({0}, 0, {1}) == 0",
    },
)
