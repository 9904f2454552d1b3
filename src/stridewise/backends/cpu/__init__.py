"""The CPU back end. Importing this package alone loads no LLVM."""


def describe() -> dict[str, str]:
    """What kernels are compiled for, and by what."""
    from . import isa
    from .runtime import codegen

    target = isa.current()
    return {
        "CPU": f"{isa.host_cpu()} ({isa.ARCHITECTURE})",
        "Instruction set": f"{target.name} ({target.vector_bytes * 8}-bit vectors)",
        "Extensions": ", ".join(target.extensions) or "none",
        "LLVM": codegen.LLVM_VERSION,
    }
