"""How OpenCL, CUDA and HIP differ from each other, for the C printer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Dialect(NamedTuple):
    """Its templates are filled by `str.format`."""

    name: str
    preamble: str  # Once for each source file.
    types: Mapping[str, str]
    vector: str
    has_vector_arithmetic: bool
    kernel: str
    pointer: str
    shared: str
    operations: Mapping[str, str]


_INTEGERS = {"int8": "char", "int16": "short", "int32": "int", "int64": "long"}
_COMMON = {"bool": "bool", "float32": "float", "float64": "double"}

OPENCL = Dialect(
    "opencl",
    # Only `fused` may round once: with contraction on, some compilers fuse even across statements. It is not
    # `fma()`, which must round once even in slow emulation. OpenCL does not say which work-items form a
    # sub-group, only that all but the last are full, so a kernel that shuffles numbers its items by them.
    preamble="""\
#define FUSED(T) static inline T fused_##T(T a, T b, T c) { return a * b + c; }
#define ALL_FUSED(T) FUSED(T) FUSED(T##2) FUSED(T##4) FUSED(T##8) FUSED(T##16)
#pragma OPENCL FP_CONTRACT ON
ALL_FUSED(float)
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
ALL_FUSED(double)
#endif
#pragma OPENCL FP_CONTRACT OFF
#ifdef SHUFFLE_XOR
#define WARP_SIZE (popcount(get_max_sub_group_size()) == 1 ? get_max_sub_group_size() : 1)
#define ITEM_BY_WARPS (get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id())
#else
#define SHUFFLE_XOR(value, distance) (value)
#define WARP_SIZE 1
#define ITEM_BY_WARPS get_local_id(0)
#endif
""",
    types=_COMMON | _INTEGERS | {f"u{name}": f"u{spelling}" for name, spelling in _INTEGERS.items()},
    vector="{type}{lanes}",
    has_vector_arithmetic=True,
    kernel="__kernel __attribute__((reqd_work_group_size({group}, 1, 1))) void {name}",
    pointer="__global {type} *restrict",
    shared="__local",
    operations={
        "group": "get_group_id(0)",
        "item": "get_local_id(0)",
        "item_by_warps": "ITEM_BY_WARPS",
        "warp_size": "WARP_SIZE",
        "shuffle_xor": "SHUFFLE_XOR({0}, (uint){1})",
        "advance": "{0} += {1}",
        "address": "({type})((size_t){0} & 255)",
        "load_aligned": "*(__global const {type} *)({0} + {1})",
        "store_aligned": "*(__global {type} *)({0} + {1}) = {2}",
        "barrier": "barrier(CLK_LOCAL_MEM_FENCE)",
        "bitcast": "as_{type}({0})",
        "fma": "fused_{type}({0}, {1}, {2})",
        "sqrt": "sqrt({0})",
        "absolute": "fabs({0})",
        "multiply_high": "(uint)((ulong){0} * {1} >> 32)",
        "claim": "atomic_cmpxchg({0}, 0, {1}) == 0",
    },
)


def opencl_shuffle_options(extensions: str, version: str) -> list[str]:
    """For a device that reports these. A compiler's own macros may name extensions that the device lacks."""
    if "cl_intel_subgroups" in extensions.split():
        return ["-DSHUFFLE_XOR=intel_sub_group_shuffle_xor"]
    if "cl_khr_subgroup_shuffle" in extensions.split() and version >= "OpenCL 2":
        return [
            "-DSHUFFLE_XOR=sub_group_shuffle_xor",
            "-cl-std=CL3.0" if version >= "OpenCL 3" else "-cl-std=CL2.0",
        ]
    return []


_WIDE = _INTEGERS | {"int64": "long long"}
_UNSIGNED = {f"u{name}": f"unsigned {spelling}" for name, spelling in _WIDE.items()}
_PACK = "template <class T, int N> struct alignas(N * sizeof(T)) Pack { T lanes[N]; };\n"
_POINTERS = {
    "address": "({type})((unsigned long long){0} & 255)",
    "load_aligned": "*(const {type} *)({0} + {1})",
    "store_aligned": "*({type} *)({0} + {1}) = {2}",
}
# CUDA and HIP must be compiled with floating-point contraction off, since only `fma` may be fused.
CUDA = Dialect(
    "cuda",
    preamble=f"""{_PACK}\
template <class To, class From> __device__ inline To bits(From from) {{
  union {{ From from; To to; }} both = {{from}};
  return both.to;
}}
""",
    types=_COMMON | _WIDE | _UNSIGNED | {"int8": "signed char"},
    vector="Pack<{type}, {lanes}>",
    has_vector_arithmetic=False,
    # Without the 1, ptxas spills a few registers whenever that fits one more work-group on a compute unit.
    kernel='extern "C" __global__ __launch_bounds__({group}, 1) void {name}',
    pointer="{type} *__restrict__",
    shared="__shared__",
    operations={
        "group": "blockIdx.x",
        "item": "threadIdx.x",
        # After `+=`, NVRTC adds the offset to each index, and an address takes four instructions, not one.
        "advance": "{0} = ({type} *)__cvta_global_to_generic("
        "__cvta_generic_to_global({0}) + {1} * sizeof({type}))",
        "item_by_warps": "threadIdx.x",
        "warp_size": "32",
        "shuffle_xor": "__shfl_xor_sync(0xffffffffU, {0}, (int){1})",
        **_POINTERS,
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
    # GCN and CDNA have wavefronts of 64. RDNA's have 32, and one of 64 permutes only within its halves.
    preamble=f"""{_PACK}\
#ifdef __GFX9__
#define WARP_SIZE 64
#else
#define WARP_SIZE 32
#endif
""",
    kernel='extern "C" __attribute__((global, amdgpu_flat_work_group_size({group}, {group}))) void {name}',
    shared="__attribute__((shared))",
    operations={
        "group": "__builtin_amdgcn_workgroup_id_x()",
        "item": "__builtin_amdgcn_workitem_id_x()",
        "advance": "{0} += {1}",
        "item_by_warps": "__builtin_amdgcn_workitem_id_x()",
        "warp_size": "WARP_SIZE",
        "shuffle_xor": "__builtin_amdgcn_ds_bpermute("
        "((__builtin_amdgcn_workitem_id_x() ^ (int){1}) & (WARP_SIZE - 1)) << 2, {0})",
        **_POINTERS,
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
