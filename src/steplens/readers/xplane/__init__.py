"""XPlane: what JAX and TensorFlow write."""
