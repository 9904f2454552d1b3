"""Small steps that share a launch."""
