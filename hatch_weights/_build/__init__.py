"""From models.yaml to the files that ship. Nothing here knows of Hatch."""
