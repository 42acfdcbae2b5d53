"""Text, plots and pages, made from stored results alone. Nothing here imports torch."""
