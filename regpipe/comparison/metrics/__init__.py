"""Measurements on a registered group."""
