"""The sampler of every evaluation. It shares no code with the scripts whose results it measures."""

import inspect
from typing import Any

import torch
from tqdm import tqdm
from transformers.cache_utils import DynamicLayer

Ids = list[int]


def choose(logits: torch.Tensor, temperature: float, uniforms: torch.Tensor) -> torch.Tensor:
    """Each row's token, found by inverting the CDF at its uniform number."""
    if not temperature:
        return logits.argmax(-1)
    cdf = (logits.float() / temperature).softmax(-1).cumsum(-1)  # [rows, vocabulary]
    return torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:])[:, 0]


def decode(model: Any, prompts: list[Ids], uniforms: torch.Tensor, temperature: float, stops: set[int]) -> list[Ids]:
    """One batch. `uniforms` is [prompts, responses to each, the most tokens]."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    positions = (mask.cumsum(1) - 1).relu()
    output = model(ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1)
    # The cache's name differs between releases of transformers.
    [keyword] = {"cache", "past_key_values", "cache_params"} & set(inspect.signature(model.forward).parameters)
    cache = output[keyword]
    attends = any(isinstance(layer, DynamicLayer) for layer in cache.layers)  # Mamba masks only its prompt

    rows = [row for row in range(len(prompts)) for _ in uniforms[row]]  # each sample's row of the cache
    responses = samples = [Ids() for _ in rows]
    logits, uniforms = output.logits[rows, -1], uniforms.flatten(0, 1)
    for step in range(uniforms.shape[1]):
        tokens = choose(logits, temperature, uniforms[:, step])
        for each, token in zip(samples, tokens.tolist(), strict=True):
            if not each or each[-1] not in stops:
                each.append(token)
        going = [i for i, each in enumerate(samples) if each[-1] not in stops]
        if step + 1 == uniforms.shape[1] or not going:
            break
        if step == 0 or len(going) <= 0.8 * len(samples):  # dropping finished rows copies the cache, so it waits
            kept = [rows[i] for i in going]
            cache.reorder_cache(torch.tensor(kept, device=model.device))
            samples = [samples[i] for i in going]
            tokens, uniforms, mask = tokens[going], uniforms[going], mask[kept]
            rows = list(range(len(samples)))
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        inputs = {"attention_mask": mask if attends else None, "position_ids": mask.sum(1, keepdim=True) - 1}
        logits = model(tokens[:, None], use_cache=True, **inputs, **{keyword: cache}).logits[:, -1]
    return responses


@torch.inference_mode()
def sample(
    model: Any,
    prompts: list[Ids],
    k: int,
    length: int,
    temperature: float,
    stop_ids: set[int],
    seed: int,
    batch_size: int = 128,
) -> list[Ids]:
    """k responses to each prompt, in order, each with its stop id if it reached one. Temperature 0 is greedy. One seed
    gives every model the same random numbers, whatever the batch size."""
    uniforms = torch.rand(len(prompts), k, length, generator=torch.Generator().manual_seed(seed))
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))  # little padding
    size, groups = max(1, batch_size // k), dict[int, list[Ids]]()
    for start in tqdm(range(0, len(order), size), "generating", disable=None, leave=False):
        batch = order[start : start + size]
        responses = decode(model, [prompts[i] for i in batch], uniforms[batch].to(model.device), temperature, stop_ids)
        groups |= {i: responses[n * k : (n + 1) * k] for n, i in enumerate(batch)}
    return [response for i in sorted(groups) for response in groups[i]]
