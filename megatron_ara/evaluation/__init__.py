"""Scores of a Hugging Face model."""
