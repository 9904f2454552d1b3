"""What each CPU kernel computes, in the kernel language. How big its tiles and tasks are is decided elsewhere."""
