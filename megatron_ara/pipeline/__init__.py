"""The chain of steps that a recipe names."""
