"""Analyses that need several ranks: who waited for whom, clock offsets, stragglers and hangs.

`matching` gathers every rank's collectives, pairs them across ranks and aligns the clocks, and
`job` holds the result for the other modules. Hangs are found from `flight_records` instead.
"""
