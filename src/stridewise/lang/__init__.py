"""The kernel language: Python functions that trace into a structured `Function`, and its printers."""
