"""Stridewise."""
