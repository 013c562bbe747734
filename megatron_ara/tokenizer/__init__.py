"""Vocabulary extension and fertility."""
