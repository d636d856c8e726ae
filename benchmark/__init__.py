"""Data preparation, recipes, evaluation and reports. Run each module from the repository root with `python -m`."""
