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
