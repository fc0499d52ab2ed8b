"""Find, map and verify the files that were shipped. Nothing here knows of onnxruntime."""
