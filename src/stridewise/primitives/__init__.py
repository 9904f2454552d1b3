"""The few operations that a back end implements: each with its shape rule, NumPy reference and cost."""
