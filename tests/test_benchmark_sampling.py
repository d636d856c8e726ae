import pytest
import torch
from tiny import make_model

from benchmark.sampling import sample

PROMPTS = [[5, 6], [7], [8, 5, 9, 9, 6, 7, 5], [6, 6, 9]]
STOPS = set(range(12))
KINDS = {
    "gpt2": {},
    "mistral": {"sliding_window": 3, "num_key_value_heads": 1},
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1},
}


@pytest.mark.parametrize("kind", KINDS)
def test_padded_batches_give_the_samples_of_a_plain_loop(kind):
    model = make_model(kind, **KINDS[kind]).requires_grad_(False)
    uniforms = torch.rand(12, 6, generator=torch.Generator().manual_seed(1))
    repeated = [prompt for prompt in PROMPTS for _ in range(3)]
    expected = []
    for row, prompt in zip(uniforms, repeated, strict=True):
        ids = []
        while len(ids) < 6 and not STOPS & set(ids):
            probs = (model(torch.tensor([prompt + ids])).logits[0, -1] / 0.7).softmax(-1)
            ids.append(int((probs.cumsum(0) < row[len(ids)]).sum()))
        expected.append(ids)
    assert len({len(ids) for ids in expected}) > 2
    for batch_size in (6, 12):
        assert sample(model, PROMPTS, 3, 6, 0.7, STOPS, seed=1, batch_size=batch_size) == expected
