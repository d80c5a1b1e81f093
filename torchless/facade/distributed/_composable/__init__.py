"""Where `fully_shard` was first published."""
