"""The stored record, its statistics and the comparison of two. Nothing here imports torch."""
