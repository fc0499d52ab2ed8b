"""Read and write files: planned content, wheels and sdists, each whole or not at all."""
