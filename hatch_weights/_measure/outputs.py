from .arrays import difference as difference  # TEMPORARY
