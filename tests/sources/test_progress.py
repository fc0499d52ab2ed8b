import os
import subprocess
import sys

from tests.support import needs

CODE = """
import time
from hatch_weights._progress import Progress
with Progress("quick", 10**9) as progress:
    progress.advance(10**8)
with Progress("slow", 0) as progress:
    time.sleep(1.1)
    progress.reach(10**8, 10**9)
"""


@needs.terminals
def test_long_work_gets_a_bar_on_a_terminal():
    screen, terminal = os.openpty()
    subprocess.run([sys.executable, "-c", CODE], stderr=terminal, check=True)
    shown = os.read(screen, 4096)
    assert b"\rslow:  10%|" in shown
    assert b"quick" not in shown
