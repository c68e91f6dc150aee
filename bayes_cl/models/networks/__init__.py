"""A torch module as a model: its anatomy, layers, heads, likelihoods, curvature and features."""
