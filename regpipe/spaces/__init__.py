"""Carrying images, labels and points between the spaces of a saved result."""
