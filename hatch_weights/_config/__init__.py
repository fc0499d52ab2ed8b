"""models.yaml, read into frozen values, and the names, paths, URLs and settings that it holds."""
