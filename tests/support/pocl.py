"""Makes PoCL compile several times sooner, for tests that run each of many kernels once.

Most of its time for a small kernel goes to parsing the declarations of every built-in function, and to
optimising. So the text declares the few that it calls, and is not optimised. A new process is not affected.
"""

import ctypes
import re
from contextlib import contextmanager

# Unoptimised, each value takes stack for every work-item of a group. A few powers in float64 overflow 8 MB.
_STACK_BYTES = 64 << 20
_FLOATS = ("float", "double")
_TYPES = (*_FLOATS, "char", "short", "int", "long", "uchar", "ushort", "uint", "ulong")
_SPACES = ("__global", "__local")
# A pattern for a function's name, and its overloads. `{n}` is the number of lanes, and `{to}` a type.
_BUILT_INS = {
    r"get_group_id|get_local_id": ["size_t {name}(uint)"],
    r"barrier": ["void __attribute__((convergent)) {name}(cl_mem_fence_flags)"],
    r"atomic_cmpxchg": ["int {name}(volatile __global int *, int, int)"],
    r"sqrt|fabs": [f"{t}{n} {{name}}({t}{n})" for t in _FLOATS for n in ("", 2, 4, 8, 16)],
    r"vload(?P<n>\d+)": [f"{t}{{n}} {{name}}(size_t, const {s} {t} *)" for t in _TYPES for s in _SPACES],
    r"vstore(?P<n>\d+)": [f"void {{name}}({t}{{n}}, size_t, {s} {t} *)" for t in _TYPES for s in _SPACES],
    r"convert_(?P<to>[a-z]+)(?P<n>\d+)(_sat)?": [f"{{to}}{{n}} {{name}}({t}{{n}})" for t in _TYPES],
}


def hurry(monkeypatch):
    from stridewise.backends.gpu.drivers import opencl

    build = opencl.build

    def build_quickly(context, device, text, options):
        if "PoCL 3." in device.platform.version:  # Other releases lay their headers out differently.
            text, options = _declarations(text) + text, [*options, "-D_OPENCL_H_", "-cl-opt-disable"]
        return build(context, device, text, options)

    monkeypatch.setattr(opencl, "build", build_quickly)


@contextmanager
def large_stacks():
    """For the threads that start meanwhile, as PoCL's do when its device is found. It takes glibc."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "pthread_setattr_default_np"):
        yield
        return
    usual, large = ((ctypes.c_int64 * 16)() for _ in range(2))  # Room for any pthread_attr_t.
    assert libc.pthread_getattr_default_np(usual) == libc.pthread_getattr_default_np(large) == 0
    assert libc.pthread_attr_setstacksize(large, ctypes.c_size_t(_STACK_BYTES)) == 0
    assert libc.pthread_setattr_default_np(large) == 0
    try:
        yield
    finally:
        libc.pthread_setattr_default_np(usual)


def _declarations(text):
    return "".join(
        f"__attribute__((overloadable)) {overload.format(name=name, **match.groupdict())};\n"
        for name in sorted(set(re.findall(r"(\w+)\(", text)))
        for pattern, overloads in _BUILT_INS.items()
        if (match := re.fullmatch(pattern, name))
        for overload in overloads
    )
