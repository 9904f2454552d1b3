"""Traced arrays, which follow NumPy and build a graph."""
