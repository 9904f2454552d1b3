"""Back ends: kernels, the schedules that size them, and the runtime that launches them."""
