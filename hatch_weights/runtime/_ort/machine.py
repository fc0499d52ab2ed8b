"""What the system says of this machine and its processor."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

# The x86 flags that choose onnxruntime's kernels. The others vary with the kernel and microcode.
_X86_FEATURES = ("amx", "avx", "bmi", "f16c", "fma", "sse", "ssse")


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
