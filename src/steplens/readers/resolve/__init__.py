"""What every reader works out in the same way: order, nesting, steps and phases."""
