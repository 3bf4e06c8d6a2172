"""Simulated patients with known correspondences."""
