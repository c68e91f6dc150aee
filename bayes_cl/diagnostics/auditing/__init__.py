"""How far each scheme's posterior is from the truth, and why.

`procedure` measures the `gaps` to its `references`, and `findings` puts them into words.
"""

from bayes_cl.diagnostics.auditing.procedure import Auditor
from bayes_cl.diagnostics.auditing.result import Audit

__all__ = ["Audit", "Auditor"]
