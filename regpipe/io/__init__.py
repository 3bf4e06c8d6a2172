"""Samplesheets and groups."""
