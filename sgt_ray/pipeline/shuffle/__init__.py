"""Token shards to blocks, in the planned order."""
