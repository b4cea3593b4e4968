"""The readers for XPlane, the profile format of JAX and TensorFlow."""
