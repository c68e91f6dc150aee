"""Run the Python code blocks of Markdown files. The blocks of one file share their names."""

import re
import sys
from pathlib import Path

for page in map(Path, sys.argv[1:]):
    blocks = re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )
    if not blocks:
        sys.exit(f"{page} has no Python code")
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "__main__"})
