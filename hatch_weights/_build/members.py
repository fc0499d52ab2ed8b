from .write import loader_files as loader_files  # TEMPORARY
