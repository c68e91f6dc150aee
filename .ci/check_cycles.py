"""Fail if modules import each other in a circle, even inside functions or under TYPE_CHECKING."""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("bayes_cl", cache_dir=None)
importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
try:
    TopologicalSorter(importers).prepare()
except CycleError as error:
    sys.exit(f"import cycle: {' → '.join(error.args[1])}")
