"""From models.yaml to the artifacts that ship. Nothing here knows of Hatch.

`wheel.build_wheel` is the place to start reading.
"""
