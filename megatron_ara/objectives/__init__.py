"""What the training loop optimises."""
