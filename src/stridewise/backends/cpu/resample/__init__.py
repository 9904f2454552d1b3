"""Resizing and pooling."""
