"""What this machine's processor can do, and how much memory this process may still use."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# The x86 flags that choose onnxruntime's kernels. The others vary with the kernel and microcode.
_X86_FEATURES = ("amx", "avx", "bmi", "f16c", "fma", "sse", "ssse")
_CGROUP_FILES = {
    # By controller (none in cgroup v2): the limit, the use, and the prefix of memory.stat's keys.
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def cpu_features() -> list[str]:
    if sys.platform == "win32":
        import ctypes

        present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        features = [str(feature) for feature in range(128) if present(feature)]
        return [os.environ.get("PROCESSOR_IDENTIFIER", ""), *features]
    elif sys.platform == "darwin":  # noqa: RET505 (mypy follows platforms only through branches)
        import ctypes

        brand = ctypes.create_string_buffer(256)
        size = ctypes.c_size_t(len(brand))
        sysctl = ctypes.CDLL(None).sysctlbyname
        sysctl(b"machdep.cpu.brand_string", brand, ctypes.byref(size), None, ctypes.c_size_t(0))
        return [os.uname().machine, brand.value.decode(errors="replace")]
    else:
        with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
            for line in lines:
                key, _, value = line.partition(":")
                if key.strip() in ("flags", "Features", "features", "isa", "cpu"):
                    found = sorted(value.split())
                    if key.strip() == "flags":
                        found = [flag for flag in found if flag.startswith(_X86_FEATURES)]
                    return [os.uname().machine, *found]
        return [os.uname().machine]


def host_name() -> str:
    if sys.platform == "win32":
        return os.environ.get("COMPUTERNAME", "")
    return os.uname().nodename


def available_memory(root: Path = Path("/")) -> int | None:
    """Bytes that this process can still allocate without being killed, if that is known."""
    if sys.platform == "win32":
        import ctypes

        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size.
        return int(status[2]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else None
    elif sys.platform == "darwin":  # noqa: RET505
        # macOS swaps on demand and has no cheap figure for free memory.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    else:
        system = _numbers(root / "proc/meminfo").get("MemAvailable")
        bounds = [*_cgroup_room(root), *_rlimit_room(root)]
        return min(bounds if system is None else [system, *bounds], default=None)


def release_free_memory() -> None:
    """Return freed memory to the system. glibc keeps what onnxruntime used while loading."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):  # musl has no malloc_trim.
            import ctypes

            ctypes.CDLL(None).malloc_trim(0)


def _numbers(path: Path) -> dict[str, int]:
    """Read lines such as `MemAvailable: 12 kB` or `inactive_file 4096`, in bytes."""
    numbers = {}
    with suppress(OSError):
        for key, *words in filter(None, map(str.split, path.read_text("latin-1").splitlines())):
            if words and words[0].isdigit():
                numbers[key.rstrip(":")] = int(words[0]) * (1024 if words[1:] == ["kB"] else 1)
    return numbers


def _cgroup_room(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            limit_file, use_file, prefix = _CGROUP_FILES[controller]
            # Every ancestor's limit applies, and in a container only the top may be visible.
            own = PurePosixPath(group.lstrip("/"))
            for level in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / controller / level
                with suppress(OSError, ValueError):  # No such level, or its limit is "max".
                    limit = int((folder / limit_file).read_text())
                    used = int((folder / use_file).read_text())
                    stat = _numbers(folder / "memory.stat")
                    cache = sum(stat.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                    yield max(limit - used + cache, 0)


def _rlimit_room(root: Path) -> Iterator[int]:
    if sys.platform != "win32":
        import resource

        status = _numbers(root / "proc/self/status")
        for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            limit = resource.getrlimit(kind)[0]
            if limit != resource.RLIM_INFINITY:
                yield max(limit - status.get(used, 0), 0)
