"""Teach an English language model Arabic, on Megatron-Core."""
