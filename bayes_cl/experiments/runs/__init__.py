"""Running the arms of an experiment, with checkpoints and progress.

A run is the same in this process, in a pool of workers and on a Dask cluster.
"""
