"""The release policy, and the checks on a finished wheel."""
