"""Sample a trained policy on the unseen openings, and measure sentiment and KL from SFT."""

from pathlib import Path

from benchmark.demo import models
from benchmark.demo.stages import RESPONSE_LENGTH, TEMPERATURE
from benchmark.files import Row


def evaluate(policy: Path, sft: Path, openings: list[str], seed: int) -> list[Row]:
    """One row for each opening. `kl` is log π(y|x) − log π_SFT(y|x), whose mean over samples y is the KL."""
    model, tokenizer = models.load(str(policy))
    eos = tokenizer.eos_token_id
    samples = models.sample(model, tokenizer(openings).input_ids, 1, RESPONSE_LENGTH, TEMPERATURE, {eos}, seed)
    completions = tokenizer.batch_decode([each.ids for each in samples], skip_special_tokens=True)
    scores = models.p_positive([opening + text for opening, text in zip(openings, completions, strict=True)])
    if policy == sft:
        reference = [each.logprob for each in samples]
    else:
        reference = models.logprobs(models.load(str(sft))[0], samples, TEMPERATURE)
    return [
        {
            "prompt": opening,
            "completion": completion,
            "p_positive": score,
            "kl": each.logprob - ref_logprob,
            "tokens": len(each.ids),
            "ended": each.ids[-1] == eos,
        }
        for opening, completion, score, each, ref_logprob in zip(
            openings, completions, scores, samples, reference, strict=True
        )
    ]
