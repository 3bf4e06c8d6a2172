"""Volumes, grids and their files."""
