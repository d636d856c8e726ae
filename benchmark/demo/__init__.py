"""The sentiment task of the DPO paper (arXiv 2305.18290) through all six scripts: `python -m benchmark.demo`."""
