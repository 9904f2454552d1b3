"""What each CPU kernel computes. How big its tiles and tasks are is decided in `algorithms`."""
