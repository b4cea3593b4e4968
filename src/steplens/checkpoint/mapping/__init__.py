"""How tensors are cut, joined and reordered into other tensors, whatever the model."""
