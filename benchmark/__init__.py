"""Data preparation, recipes, evaluation and reports. Run each module from the repository root with `python -m`.

The report's modules are also installed as onefile_rlhf.benchmark, so the imports between them are relative.
"""
