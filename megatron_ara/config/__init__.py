"""The recipe's schema."""
