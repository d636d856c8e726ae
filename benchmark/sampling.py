"""The sampler of every evaluation. It shares no code with the scripts whose results it measures."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer

Ids = list[int]
CACHE_KEYWORDS = {"cache", "past_key_values", "cache_params"}  # it differs between models and releases of transformers


def choose(logits: Tensor, temperature: float, uniforms: Tensor) -> Tensor:
    """Each row's token, found by inverting the CDF at its uniform number."""
    if temperature == 0:
        return logits.argmax(-1)
    cdf = (logits.float() / temperature).softmax(-1).cumsum(-1)  # [rows, vocabulary]
    targets = uniforms[:, None] * cdf[:, -1:]  # [rows, 1]; rounding leaves the total a little off 1
    return torch.searchsorted(cdf, targets)[:, 0]


def pad_left(prompts: list[Ids], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids and their mask, each [prompts, the longest's length]."""
    width = max(len(prompt) for prompt in prompts)
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def decode(
    model: PreTrainedModel, prompts: list[Ids], uniforms: Tensor, temperature: float, stops: set[int]
) -> list[Ids]:
    """One batch. `uniforms` is [prompts, responses to each, the most tokens]."""
    _, k, length = uniforms.shape
    ids, mask = pad_left(prompts, model.device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1)
    [cache_keyword] = CACHE_KEYWORDS & set(inspect.signature(model.forward).parameters)
    cache = output[cache_keyword]
    attends = any(isinstance(layer, DynamicLayer) for layer in cache.layers)  # Mamba masks only its prompt

    # Each prompt has been read once. Its k responses share that row of the cache until they have their first tokens.
    cache_rows = [row for row in range(len(prompts)) for _ in range(k)]
    responses: list[Ids] = [[] for _ in cache_rows]
    active = list(responses)  # those that are still in the batch
    logits = output.logits[cache_rows, -1]  # [active, vocabulary]
    uniforms = uniforms.flatten(0, 1)  # [active, length]
    for step in range(length):
        tokens = choose(logits, temperature, uniforms[:, step])
        for response, token in zip(active, tokens.tolist(), strict=True):
            if step == 0 or response[-1] not in stops:
                response.append(token)
        going = [row for row, response in enumerate(active) if response[-1] not in stops]
        if step + 1 == length or not going:
            break
        if step == 0 or len(going) <= 0.8 * len(active):  # dropping finished rows copies the cache, so it waits
            kept = [cache_rows[row] for row in going]
            cache.reorder_cache(torch.tensor(kept, device=model.device))
            mask = mask[kept]
            active = [active[row] for row in going]
            tokens = tokens[going]
            uniforms = uniforms[going]
            cache_rows = list(range(len(active)))
        mask = F.pad(mask, (0, 1), value=1)
        output = model(
            tokens[:, None],
            attention_mask=mask if attends else None,
            position_ids=mask.sum(1, keepdim=True) - 1,
            use_cache=True,
            **{cache_keyword: cache},
        )
        logits = output.logits[:, -1]
    return responses


@torch.inference_mode()
def sample(
    model: PreTrainedModel,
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
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))  # little padding
    prompts_per_batch = max(1, batch_size // k)
    responses: list[Ids] = [[] for _ in range(len(prompts) * k)]
    for start in tqdm(range(0, len(order), prompts_per_batch), "generating", disable=None, leave=False):
        batch = order[start : start + prompts_per_batch]
        batch_prompts = [prompts[index] for index in batch]
        decoded = decode(model, batch_prompts, uniforms[batch].to(model.device), temperature, stop_ids)
        for row, index in enumerate(batch):
            responses[index * k : (index + 1) * k] = decoded[row * k : (row + 1) * k]
    return responses
