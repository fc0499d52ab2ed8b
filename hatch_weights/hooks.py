"""Register the build hook with Hatch."""

from hatchling.plugin import hookimpl

from ._hatch.plugin import WeightsBuildHook


@hookimpl
def hatch_register_build_hook() -> type[WeightsBuildHook]:
    return WeightsBuildHook
