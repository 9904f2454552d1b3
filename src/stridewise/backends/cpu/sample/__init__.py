"""Sampling at a grid."""
