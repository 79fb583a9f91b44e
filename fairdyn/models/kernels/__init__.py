"""Triton kernels. Imported only where a GPU supports them."""
