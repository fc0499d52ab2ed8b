"""`hatch-weights pin`: write down whatever a release must not leave open."""
