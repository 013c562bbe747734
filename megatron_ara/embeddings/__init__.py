"""Resizing a model's vocabulary and filling the new rows."""
