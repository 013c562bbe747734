"""The one trainer, on Megatron-Core."""
