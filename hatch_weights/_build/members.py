"""Write the `_weights` package into a wheel: the models, the loader and the manifest."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from .. import runtime
from .._archive.deflate import is_worth_deflating
from .._archive.wheel import WheelWriter
from .._config.model import Policy
from ..runtime._shared import manifest
from .plan import ModelPlan


def folder_of(package: str) -> str:
    return f"{package.replace('.', '/')}/_weights"


def add_weights(
    wheel: WheelWriter, folder: str, plans: Sequence[ModelPlan], policy: Policy
) -> None:
    loader = Path(runtime.__file__).parent
    for name in sorted(path.relative_to(loader).as_posix() for path in loader.rglob("*")):
        if name.endswith((".py", ".typed")):
            wheel.add_text(f"{folder}/{name}", (loader / name).read_bytes())
    models = {}
    for plan in plans:
        deflated = deflated_files(plan, policy)
        hashes = {
            name: wheel.add(f"{folder}/{plan.name}/{name}", content, deflate=name in deflated)
            for name, content in plan.files.items()
        }
        models[plan.name] = plan.manifest_entry(hashes)
    contents = manifest.Manifest(
        format=manifest.FORMAT,
version=None,
        threshold=policy.threshold,
        alignment=policy.alignment,
        models=models,
    )
    wheel.add_text(f"{folder}/{manifest.NAME}", manifest.encode(contents))


def deflated_files(plan: ModelPlan, policy: Policy) -> set[str]:
    names = {n for n, c in plan.files.items() if is_worth_deflating(c, policy.compression)}
    stored = sum(plan.files[name].size for name in plan.data if name not in names)
    if stored > plan.inline_bytes:
        # The graph holds the small tensors. Stored like the data, the whole model can be mapped
        # from the archive.
        names.discard(plan.graph)
    return names
