"""A contender's peak resident memory, in a process of its own. It needs Linux."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.harness import OURS
from benchmarks.worker import Contender, environment

STATUS = Path("/proc/self/status")
# Large arrays go back to the system when they are freed, so the resident set is what is in use.
EXACT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}


def resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", STATUS.read_text())[1]) << 10


def print_peak() -> None:
    contender, threads, is_whole = pickle.load(sys.stdin.buffer)
    call = contender(threads)
    before = 0 if is_whole else resident_bytes("VmRSS")
    call()
    if not is_whole:
        STATUS.with_name("clear_refs").write_text("5")  # Starts the high-water mark afresh.
    call()
    print(resident_bytes("VmHWM") - before)


def peak_bytes(contender: Contender, threads: int, is_whole: bool) -> int:
    """Of the whole process, loading included, or else of a warm call over the process before its first.

    Either way, all that a contender keeps between calls counts against it, its compiler's memory too.
    """
    done = subprocess.run(
        [sys.executable, "-c", f"import {__name__}; {__name__}.print_peak()"],
        input=pickle.dumps((contender, threads, is_whole)),
        env=environment(threads) | EXACT_MALLOC,
        stdout=subprocess.PIPE,
    )
    if done.returncode:
        raise BenchmarkError(f"the process that measures memory died with status {done.returncode}")
    return int(done.stdout.split()[-1])


def memory_row(name: str, peaks: dict[str, int], peer: str) -> dict[str, str]:
    row = {"peak memory": name} | {f"{key} (MB)": f"{peak / 1e6:.0f}" for key, peak in peaks.items()}
    if OURS in peaks and peer in peaks:
        row[f"ours over {peer}"] = f"{peaks[OURS] / peaks[peer]:.2f}"
    return row
