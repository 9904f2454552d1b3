"""Elementwise work and transposition."""
