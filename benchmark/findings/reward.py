"""The reward on the plain sums, for training and for pass@k."""


def correct(completions: list[str], answer: list[str], **columns: object) -> list[float]:
    """1 for the answer's digits and nothing else."""
    return [float(completion == truth) for completion, truth in zip(completions, answer, strict=True)]
