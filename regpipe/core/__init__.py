"""Deformation fields and the kernels that compute with them."""
