"""The GPU back end: one set of kernels, and a thin driver for each vendor.

Importing this loads none of them.
"""
