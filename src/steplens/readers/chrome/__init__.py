"""The reader for Chrome trace-event JSON, as PyTorch's Kineto and many other tools write it."""
