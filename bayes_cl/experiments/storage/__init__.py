"""An experiment on disk: its configuration, the work that is done, and CSV files.

A `Folder` holds one comparison or one audit, which can be stopped and resumed.
"""
