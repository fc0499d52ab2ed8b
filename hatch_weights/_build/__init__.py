"""Turn models.yaml and a backend's wheel or sdist into release artifacts, without using Hatch.

`wheel.build_wheel` is the place to start reading.
"""
