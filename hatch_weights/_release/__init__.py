"""Turn models.yaml and a backend's wheel or sdist into release artifacts, without using Hatch.

`release.build_release` is the place to start reading.
"""
