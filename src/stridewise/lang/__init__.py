"""The kernel language: Python functions that trace into a structured program, and its printers."""
