"""The name of a prepared entry, which stands for a model, an onnxruntime, a CPU and options."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import NamedTuple

from ._child import identify
from ._files import ModelFiles
from ._options import Options
from ._shared.manifest import fingerprint
from ._unlisted import UnlistedModel

_RECIPE = 3  # Raise this when entries are made differently, and the old ones are not used again.
# The x86 flags that choose onnxruntime's kernels. The others vary with the kernel and microcode.
_X86_FEATURES = ("amx", "avx", "bmi", "f16c", "fma", "sse", "ssse")


class Key(NamedTuple):
    """An entry's name, and the names under which this install marks the entries that it uses."""

    name: str
    generation: str  # All that the name stands for, except the options.
    install: str  # Stands for the place that the model is in, whichever version is there.
    user: str  # The same on this host. Hosts that share a cache may have different versions.
    file: str | None  # The path of a model that no build has seen.


def key_for(model: ModelFiles, options: Options) -> Key:
    """The key of a model's entry for these options, on this machine."""
    ort = options.ort
    identity = identify(ort)
    cpu = cpu_features(), identity[-1]
    generation = fingerprint(
        _RECIPE, model.fingerprint, identity, ort.get_available_providers(), cpu
    )
    name = fingerprint(generation, options.graph_settings(), options.custom_operators)
    if isinstance(model, UnlistedModel):
        install = fingerprint(cpu, str(model.path), str(ort.__file__))
        return Key(name, generation, install, install, str(model.path))
    places = str(model.store.root), str(ort.__file__)
    install, user = (fingerprint(host, cpu, places, model.name) for host in ("", host_name()))
    return Key(name, generation, install, user, None)


def cpu_features() -> list[str]:
    """The CPU's features as the operating system reports them."""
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
    """The name of this machine or container."""
    if sys.platform == "win32":
        return os.environ.get("COMPUTERNAME", "")
    return os.uname().nodename
