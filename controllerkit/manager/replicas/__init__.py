"""Several replicas of one operator: leader election and shards."""
