"""What users hold: compiled functions, gradients and eager operations."""
