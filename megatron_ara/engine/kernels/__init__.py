"""Triton kernels. Only a recipe with `triton: true` imports them."""
