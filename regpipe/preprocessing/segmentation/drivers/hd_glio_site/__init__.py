"""The folder on HD-GLIO's PYTHONPATH."""
