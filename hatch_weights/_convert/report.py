from .conversion import Report as Report  # TEMPORARY
