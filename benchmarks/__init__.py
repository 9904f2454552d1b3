"""Stridewise's benchmarks. From the root of the repository, on Linux or macOS:

    pip install -e ".[bench]" && pip uninstall -y openvino-telemetry
    pip install --no-deps -r benchmarks/packages.txt
    python -m benchmarks all
    python -m benchmarks models --json models.json
    python -m benchmarks --help

A *case* is one piece of work, a *contender* is one library's way to do it, and a *peer* is any
contender but Stridewise. The method:

- What is timed is what a user calls: float32 NumPy arrays in and out, with every layout change and
  weight packing that the call needs.
- Results are compared before anything is timed. A difference above 1e-4 of the largest value fails
  the run.
- Each contender has its own process and the same number of threads. They take turns, in rounds, and
  all but the one being timed are suspended, since idle thread pools spin.
- Page faults decide nothing: each process touches a large heap first, and glibc's malloc is told to
  serve every array from that heap and never to shrink it.
- Peers run at their best in float32: ONNX Runtime with all graph optimisations, OpenVINO with its
  latency hint and one reused request, and PyTorch in both of its layouts. Their telemetry stays off.
- The *ratio* is the fastest peer's median time over ours, so above 1 we are faster. Beside it stands
  the range of the same ratio taken round by round, which shows how noisy the machine was.

Keep the machine otherwise idle. Once another process takes a core, threads that spin wait whole
scheduler ticks for each other, and a 1 ms call can take 16.
"""


class BenchmarkError(Exception):
    """The run cannot go on, and the message says why."""
