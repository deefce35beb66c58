"""A pipeline of steps over many recordings, on Dask."""
