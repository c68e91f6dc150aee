"""What is modelled: the `Model` that schemes talk to, its `Density` and its `Prediction`.

`programs` makes models of Pyro and NumPyro functions, and `networks` of torch modules.
"""

from bayes_cl.models.base import Model, Moments, NetworkModel
from bayes_cl.models.density import Density

__all__ = ["Density", "Model", "Moments", "NetworkModel"]
