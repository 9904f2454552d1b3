"""Each vendor's memory, compiler and queue."""
