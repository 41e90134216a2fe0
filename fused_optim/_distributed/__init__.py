"""What an optimizer must know about the other ranks and about the wrappers that shard it."""
