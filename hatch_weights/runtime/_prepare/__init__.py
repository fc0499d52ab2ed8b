"""Make the files of a prepared entry. `steps.py` has the whole procedure."""
