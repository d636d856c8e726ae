"""The parts of benchmark/findings.sh: a recipe and a criterion for each published finding."""
