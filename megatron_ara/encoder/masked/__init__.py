"""Masked-LM pretraining of ModernBERT, on texts that lie end to end."""
