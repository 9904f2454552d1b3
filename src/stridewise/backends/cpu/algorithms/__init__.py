"""How each primitive is laid out, packed, tiled and cut into tasks for the kernel of the same name."""
