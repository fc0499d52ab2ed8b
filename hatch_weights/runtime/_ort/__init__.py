"""Make onnxruntime sessions, and prepare models so that their weights can be shared."""
