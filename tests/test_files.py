"""Writing over a file changes its content, and nothing else."""

import os
import subprocess
import sys

import pytest

from bayes_cl.files import write_atomically


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_the_mode_and_a_links_target_are_kept(mode, tmp_path):
    (tmp_path / "vault").mkdir()
    real, link = tmp_path / "vault" / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(mode)
    link.symlink_to(real)
    write_atomically(link, "new")
    assert link.is_symlink() and real.read_text() == "new"
    assert real.stat().st_mode & 0o777 == mode


def test_a_killed_writers_draft_is_private_and_goes_with_the_next_write(tmp_path):
    path = tmp_path / "rows [1].safetensors"
    path.write_text("old")
    path.chmod(0o600)
    killed = "import os, sys; from bayes_cl import files; os.fsync = os._exit\n"
    subprocess.run(
        [sys.executable, "-c", killed + "files.write_atomically(sys.argv[1], 'x')", path]
    )
    [draft] = tmp_path.glob(".*.partial")
    assert draft.stat().st_mode & 0o777 == 0o600 and path.read_text() == "old"
    living = tmp_path / f".{path.name}.{os.getppid()}.partial"
    living.touch()
    write_atomically(path, "new")
    assert set(tmp_path.iterdir()) == {path, living}
