"""Encoders: the embedding model that ranks answers."""
