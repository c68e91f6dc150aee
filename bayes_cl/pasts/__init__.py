"""What is remembered of earlier tasks: a carried belief, kept rows or weighted rows.

`coresets` has the policies that choose rows.
"""

from bayes_cl.pasts.base import Earlier, Lesson, Past
from bayes_cl.pasts.carried import Carried
from bayes_cl.pasts.drawn import Drawn
from bayes_cl.pasts.kept import Kept
from bayes_cl.pasts.weighted import WeightedRows

__all__ = ["Carried", "Drawn", "Earlier", "Kept", "Lesson", "Past", "WeightedRows"]
