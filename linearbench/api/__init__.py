"""What Python users call. Each function works in the caller's process, and leaves it as it was."""
