"""What the build needs too. It is the only layer of the loader that the build imports."""
