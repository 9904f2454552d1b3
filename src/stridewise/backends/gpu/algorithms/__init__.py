"""How each primitive is laid out and spread over work-items, for the kernel of the same name."""
