"""`steplens doctor`: tries recording, monitoring and sharding on this hardware, and measures it."""
