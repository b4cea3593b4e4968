"""Plans a conversion as data, and carries it out."""
