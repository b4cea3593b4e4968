"""How each framework names and lays out the weights of a language model."""
