"""The one place where an op, a collective, a training step or a transfer plan becomes a time.

`formulas` counts an op's FLOPs and bytes. `kernels` and `collectives` turn sizes into times with
the fitted `constants`, and hold the public estimates of one op. The other modules apply those two
models: `ops` to a captured op, `rescaling` to a recorded one, and `steps` to a transformer's step.
`transfers` times a relayout plan.
"""
