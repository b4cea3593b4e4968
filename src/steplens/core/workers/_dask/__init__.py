"""The only package that imports Dask."""
