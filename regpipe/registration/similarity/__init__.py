"""Comparing a group's scans with their mean: what the solver and groupnet both steer by."""
