"""An experiment on disk: its configuration, a record of each run, and CSV files.

A folder holds one experiment, which can be stopped, resumed and extended.
"""
