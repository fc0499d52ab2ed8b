"""What a prepared graph depends on: its source, onnxruntime, the options, and sometimes the CPU."""

import os
import sys
from contextlib import suppress
from types import ModuleType

from ._child import identify
from ._options import Options
from ._shared.manifest import fingerprint

RECIPE = 5  # Raise this when entries are made differently, and the old ones are not used again.
# The x86 flags that choose onnxruntime's kernels. The others vary with the kernel and microcode.
_X86_FEATURES = ("amx", "avx", "bmi", "f16c", "fma", "sse", "ssse")


def architecture() -> str:
    """The family of CPUs on which a portable entry serves."""
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_ARCHITECTURE", "")
    return os.uname().machine


def runtime_key(ort: ModuleType) -> str:
    """Stands for this build of onnxruntime and this way of preparing."""
    build = ort.__version__, ort.get_build_info(), ort.get_available_providers()
    return fingerprint(RECIPE, build)


def settings_key(options: Options) -> str:
    """Stands for all that shapes a portable graph, apart from its source."""
    settings = options.graph_settings(), options.custom_operators
    return fingerprint(runtime_key(options.ort), sys.platform, architecture(), settings)


def cpu_key(ort: ModuleType) -> str:
    """Stands for the CPU's features, as the system reports them and as this process sees them."""
    return fingerprint(_cpu_features(), identify(ort)[-1])


def _cpu_features() -> list[str]:
    if sys.platform == "win32":
        return [os.environ.get("PROCESSOR_IDENTIFIER", "")]  # Its maker, family and model.
    if sys.platform == "darwin":
        import ctypes

        brand = ctypes.create_string_buffer(256)
        size = ctypes.c_size_t(len(brand))
        sysctl = ctypes.CDLL(None).sysctlbyname
        sysctl(b"machdep.cpu.brand_string", brand, ctypes.byref(size), None, ctypes.c_size_t(0))
        return [brand.value.decode(errors="replace")]
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for key, _, value in (line.partition(":") for line in lines):
            if key.strip() in ("flags", "Features", "features", "isa", "cpu"):
                wanted = _X86_FEATURES if key.strip() == "flags" else ""
                return sorted(name for name in value.split() if name.startswith(wanted))
    return []
