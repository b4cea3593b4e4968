"""What is worked out in the same way for every format: order, links, devices, steps and phases."""
