"""Token shards, the staged mixture and packing."""
