"""Finds what changed between two step profiles, and whether the change is real.

`comparison` is the way in. `pairing` matches the work of the two sides and `attribution` turns the
pairs into rows. `verdict` weighs the change against its `interval`, the workloads and the machine.
"""
