"""Replays recorded steps as a dependency graph, to find what a change would really gain.

Making a kernel faster shortens the step only if the step was waiting for it. So the replay
rebuilds who waited for what, and computes every time again with some durations changed:

1. `window` cuts a few consecutive steps out of one rank's capture.
2. `streams` and `waits` infer the dependencies in it: what each kernel waited for, the order of
   the host's work, and where the host blocked on the device.
3. `timeline` turns these into one rank's nodes (instants) and edges (delays).
4. `model` joins several ranks at their collectives into one `graph`, and replays it with `changes`.

A replay with no change reproduces the recorded times. All times are integer nanoseconds.
"""
