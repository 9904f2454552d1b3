"""Running plans: programs and their caches, tuning and the profiler."""
