"""The reference CNN, its data and its training loop."""
