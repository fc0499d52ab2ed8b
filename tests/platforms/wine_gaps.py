"""Runs at each start of Python under Wine 8, and covers the ways in which that is not Windows."""

import _winapi
import os


def _refuse_link(*_, **__):
    raise OSError(0, "A required privilege is not held by the client", None, 1314)


# Wine reports success and makes no link. Windows refuses, unless it is in developer mode.
os.symlink = _refuse_link
# Wine lacks this function, and shutil does without it.
del _winapi.CopyFile2
# With this flag, a new process starts a console host. If the process is killed at that moment,
# Wine's host never ends, and keeps the process's files open. No window can appear here anyway.
_winapi.CREATE_NO_WINDOW = 0
