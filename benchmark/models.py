"""Generation, KL and reward scores for evaluation, through the plain transformers calls that any user would make.

None of the training scripts' code is used here, so their fast path does not mark its own work.
"""

import sys
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

Prompt = str | list[dict[str, str]]


def load(model_class: Any, path: str, dtype: str, spare_tokenizer: str | None = None) -> tuple[Any, Any]:
    try:
        model, info = model_class.from_pretrained(path, dtype=dtype, output_loading_info=True)
        tokenizer = AutoTokenizer.from_pretrained(path)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {path}: {error}")
    if info["missing_keys"]:
        sys.exit(f"error: {path} is no trained {type(model).__name__}: it lacks {sorted(info['missing_keys'])[:3]}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are missing
        if not spare_tokenizer:
            sys.exit(f"error: {path} has no tokenizer files")
        print(f"warning: {path} has no tokenizer files, and gets those of {spare_tokenizer}", file=sys.stderr)
        tokenizer = AutoTokenizer.from_pretrained(spare_tokenizer)
    return model.to(PartialState().device), tokenizer


def encode_prompt(tokenizer: Any, prompt: Prompt, max_length: int) -> list[int]:
    """A long prompt loses its start, but not its BOS."""
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt, verbose=False)
    elif tokenizer.chat_template:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    else:
        sys.exit(f"error: the prompts are chat messages, but {tokenizer.name_or_path} has no chat template")
    kept = int(ids[0] == tokenizer.bos_token_id)
    return ids[:kept] + ids[max(kept, len(ids) - max_length + kept) :]


class Policy:
    def __init__(self, path: str, dtype: str) -> None:
        self.model, self.tokenizer = load(AutoModelForCausalLM, path, dtype)
        stops = self.model.generation_config.eos_token_id
        self.stop_ids = sorted({self.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])} - {None})
        # Forget the checkpoint's own sampling settings, which `generate` would otherwise apply.
        self.model.generation_config = GenerationConfig(eos_token_id=self.stop_ids, pad_token_id=self.stop_ids[0])

    def generate(self, prompts: list[list[int]], max_new_tokens: int, temperature: float) -> list[list[int]]:
        """One response for each prompt, up to and including its first stop id."""
        width = max(map(len, prompts))
        ids = torch.tensor([[self.stop_ids[0]] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        device = self.model.device
        output = self.model.generate(
            ids.to(device), attention_mask=mask.to(device), max_new_tokens=max_new_tokens, **sampling
        )
        return [
            row[: next((i + 1 for i, token in enumerate(row) if token in self.stop_ids), None)]
            for row in output[:, width:].tolist()
        ]

    @torch.no_grad()
    def logprobs(self, prompt: list[int], response: list[int], temperature: float) -> torch.Tensor:
        ids = torch.tensor([prompt + response[:-1]], device=self.model.device)
        logits = self.model(ids, logits_to_keep=len(response)).logits[0, -len(response) :]  # (response, vocabulary)
        return (logits.float() / temperature).log_softmax(-1)

    def kl(self, reference: "Policy", prompt: list[int], response: list[int], temperature: float) -> float:
        """Each position's exact KL, summed. Over responses sampled at this temperature, it has the mean of the
        scripts' objective/kl and less noise."""
        ours, theirs = (policy.logprobs(prompt, response, temperature) for policy in (self, reference))
        return (ours.exp() * (ours - theirs)).sum().item()


class RewardModel:
    def __init__(self, path: str, dtype: str, spare_tokenizer: str | None = None) -> None:
        self.model, self.tokenizer = load(AutoModelForSequenceClassification, path, dtype, spare_tokenizer)
        if self.model.config.num_labels != 1:
            sys.exit(f"error: {path} has {self.model.config.num_labels} outputs, and a reward model has one")
        if self.tokenizer.eos_token_id is None:
            sys.exit(f"error: {path} has no EOS token, at which its score would be read")
        self.model.config.pad_token_id = None  # read at the last token, even where the pad id is EOS

    @torch.no_grad()
    def score(self, prompt: Prompt, response: str, max_prompt_length: int) -> float:
        """The score of the response followed by EOS, less the model's offset."""
        ids = encode_prompt(self.tokenizer, prompt, max_prompt_length)
        ids += [*self.tokenizer.encode(response, add_special_tokens=False), self.tokenizer.eos_token_id]
        ids = ids[-getattr(self.model.config, "max_position_embeddings", len(ids)) :]
        score = self.model(torch.tensor([ids], device=self.model.device)).logits.item()
        return score - getattr(self.model.config, "reward_offset", 0.0)
