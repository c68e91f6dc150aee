"""Write the files in this folder. To be run with the library at commit 3ae80e1, and at no other.

    PYTHONPATH=tests OMP_NUM_THREADS=1 python -m release.checkpoint_2.write

The files stand for what users have on disk. If a test of them fails, mend the library.
"""

import json
from pathlib import Path

from release.checkpoint_2 import cases

HERE = Path(__file__).parent

if __name__ == "__main__":
    lines = []
    for name, case in cases.CHECKPOINTS.items():
        learner = case.learner()
        for index in range(case.updates):
            case.learn(learner, index)
        learner.save(HERE / f"{name}.safetensors")
        lines.append(f"{json.dumps(name)}: {json.dumps(cases.held(learner))}")
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
