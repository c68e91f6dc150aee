"""Many runs: comparisons, sweeps, audits and reproductions.

Each reads its `inputs`, makes its `runs`, keeps them in `storage` and writes a `report`.
"""
