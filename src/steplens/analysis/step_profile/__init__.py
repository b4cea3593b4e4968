"""Reduces a run to a `StepProfile`: its step times, and where the time of its mean step goes.

That is all that `compare` needs, and it is what a baseline file stores. `build` is the way in:
it picks steps (`samples`), cuts them into slices and names the code behind each (`sites`),
and adds up the slices by site (`attribution`).
"""
