"""Compiling and loading kernels, and the thread pool that runs them."""
