"""Options, saved models and run folders of earlier releases still work."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RELEASED = ROOT.parent / "shared" / "released"


@pytest.mark.slow
@pytest.mark.skipif(not RELEASED.is_dir(), reason="../shared/released is absent")
def test_behaviour_matches_the_archived_releases():
    command = [sys.executable, RELEASED / "observe.py", *sorted(RELEASED.glob("*.tar.xz"))]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
