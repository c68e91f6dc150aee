"""What a user gives to an experiment, checked and turned into objects.

Specs of schemes and coresets, arms, networks, data sources, sweep files and own code.
"""
