"""Work on the workers of a Dask cluster that somebody else has started."""
