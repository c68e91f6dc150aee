"""How a target is fitted, with no notion of tasks: SVI, NUTS, Adam and moment propagation."""
