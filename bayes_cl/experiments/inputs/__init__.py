"""What a user gives an experiment: arms, specs, own code, networks, streams and sweep files."""
