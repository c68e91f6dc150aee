"""Run the Python of the README and of every manual page that has some, or of the pages given.

A page's blocks make one script, which runs in a process and an empty folder of its own. A block
whose first line is a comment with a file's name, such as `# model.py`, is saved under that name.
"""

import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.\w+)\n")


def blocks(page: Path) -> list[tuple[str, str]]:
    """(language, text) for each fenced block."""
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def pages_with_python() -> list[Path]:
    """The tutorials come first, since a new user runs them first."""
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    found = [page for page in pages if "python" in dict(blocks(page))]
    return sorted(found, key=lambda page: not page.name.startswith("tutorial"))


def passes(page: Path) -> bool:
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        script = []
        for language, text in blocks(page):
            if named := FILE_NAME.match(text):
                Path(folder, named[1]).write_text(text, encoding="utf-8")
            elif language == "python":
                script.append(text)
        Path(folder, "page.py").write_text("\n".join(script), encoding="utf-8")
        run = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True)
    outcome = f"failed\n{run.stderr.decode()}" if run.returncode else "passed"
    print(f"{page.name} ({time.perf_counter() - began:.0f} s) {outcome}", flush=True)
    return run.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(passes, map(Path, sys.argv[1:] or pages_with_python())))
    sys.exit(not all(outcomes))
