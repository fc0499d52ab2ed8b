"""How much memory a process holds privately, how much more it may take, and giving it back.

The child processes are handed this module's code, so it imports nothing of the loader.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

# Taken now, since an upgrade may replace this file before a child process needs the code.
CODE = sys._getframe().f_code if hasattr(sys, "_getframe") else None

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CGROUP_FILES = [
    # The controller (none in cgroup v2), a limit, the use, and the prefix of memory.stat's keys.
    ("", "memory.max", "memory.current", ""),
    ("", "memory.high", "memory.current", ""),  # Past this one, the kernel stalls the processes.
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def private_memory(pid: int) -> int:
    """The bytes of a process that no file backs, or 0 if the system does not say."""
    if sys.platform == "win32":
        import ctypes

        kernel = ctypes.WinDLL("kernel32")
        process = kernel.OpenProcess(0x1010, False, pid)  # The rights to query and to read.
        counters = (ctypes.c_size_t * 10)()  # PROCESS_MEMORY_COUNTERS, after two 32-bit fields.
        kernel.K32GetProcessMemoryInfo(process, counters, ctypes.sizeof(counters))
        kernel.CloseHandle(process)
        return int(counters[8 // ctypes.sizeof(ctypes.c_size_t) + 6])  # PagefileUsage
    elif sys.platform == "darwin":  # noqa: RET505 (mypy follows platforms only through branches)
        import ctypes

        usage = (ctypes.c_uint64 * 12)()  # rusage_info_v0
        ctypes.CDLL(None).proc_pid_rusage(pid, 0, usage)
        return int(usage[9])  # ri_phys_footprint
    else:
        # A low-memory session asks after every run, so this parses only the one line.
        with suppress(OSError, IndexError), open(f"/proc/{pid}/status", "rb", 0) as status:
            return int(status.read().split(b"RssAnon:")[1].split(None, 1)[0]) << 10
        return 0


def available_memory() -> int | None:
    """Bytes that this process and its children can still take without a kill, if that is known."""
    if sys.platform == "win32":
        import ctypes

        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size.
        return int(status[2]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else None
    elif sys.platform == "darwin":  # noqa: RET505
        # macOS swaps on demand and has no cheap figure for free memory.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    else:
        system = read_figures(Path("/proc/meminfo")).get("MemAvailable")
        return min([*_cgroup_room(), *([] if system is None else [system])], default=None)


def room_under_rlimits() -> int | None:
    """Bytes that this process's own resource limits still let it take, if it has such limits."""
    rooms = []
    if sys.platform != "win32":
        import resource

        used = read_figures(Path("/proc/self/status"))
        for kind, key in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                rooms.append(limit - used.get(key, 0))
    return min(rooms, default=None)


def release_free_memory() -> None:
    """Return freed memory to the system. glibc keeps it otherwise, and other C libraries do not."""
    if trim := _glibc_function("malloc_trim"):
        trim(0)


def reuse_freed_blocks(size: int) -> None:
    """Have glibc keep freed blocks below this size for reuse, and unmap larger ones at once."""
    if mallopt := _glibc_function("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, 4 * size)


@cache
def _glibc_function(name: str) -> Callable[..., int] | None:
    """A function of glibc's allocator, or None if this system has another C library."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            return getattr(ctypes.CDLL(None), name, None)
    return None


def read_figures(path: Path) -> dict[str, int]:
    """Read lines such as `MemAvailable: 12 kB` or `inactive_file 4096`, in bytes."""
    figures = {}
    with suppress(OSError):
        for key, *words in filter(None, map(bytes.split, path.read_bytes().splitlines())):
            if words and words[0].isdigit():
                scale = 1024 if words[1:] == [b"kB"] else 1
                figures[key.decode().rstrip(":")] = int(words[0]) * scale
    return figures


def _cgroup_room() -> Iterator[int]:
    try:
        memberships = os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        for controller, limit_file, use_file, prefix in _CGROUP_FILES:
            # Every ancestor's limit applies, and in a container only the top may be visible.
            own = PurePosixPath(group.lstrip("/"))
            for level in (own, *own.parents) if controller in controllers.split(",") else ():
                folder = Path("/sys/fs/cgroup", controller, level)
                with suppress(OSError, ValueError):  # No such level, or its limit is "max".
                    limit = int((folder / limit_file).read_bytes())
                    used = int((folder / use_file).read_bytes())
                    stat = read_figures(folder / "memory.stat")
                    cache = sum(stat.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                    yield max(limit - used + cache, 0)
