"""What is remembered of earlier tasks: a belief, kept or weighted rows, or each class's moments.

`coresets` has the policies that choose rows.
"""

from bayes_cl.pasts.base import Earlier, Lesson, Past
from bayes_cl.pasts.carried import Carried
from bayes_cl.pasts.drawn import Drawn
from bayes_cl.pasts.kept import Kept
from bayes_cl.pasts.summarised import Summarised
from bayes_cl.pasts.weighted import WeightedRows

__all__ = ["Carried", "Drawn", "Earlier", "Kept", "Lesson", "Past", "Summarised", "WeightedRows"]
