"""Results as blocks, and the renderers of blocks.

`result` and `blocks` define what an operation returns. `terminal`, `notebook` and `serialization`
render it. Each other module turns one family of results into blocks.
"""
