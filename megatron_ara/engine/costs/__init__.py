"""What a step will take in memory and in time, and the layout that follows from that."""
