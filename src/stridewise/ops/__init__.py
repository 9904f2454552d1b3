"""The public operations, one module a family: arguments, checks, and composition from primitives."""
