"""From a Python function to a plan: tracing, the passes, the plan cache and the profiler."""
