"""What a model is made of, and how its config is read."""
