"""Models, KL and reward scores for evaluation, through the plain transformers calls that any user would make.

None of the training scripts' code is used here, so their fast path does not mark its own work.
"""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import cached_file, find_adapter_config_file, has_file

Prompt = str | list[dict[str, str]]
ModelClass = type[AutoModelForCausalLM] | type[AutoModelForSequenceClassification]
MODEL_FILES = ["*.safetensors", "*.bin", "*config.json", "tokenizer*", "*.jinja"]


def base_of(path: str) -> str | None:
    """The model that a PEFT adapter goes on, or None if `path` is a whole model."""
    file = find_adapter_config_file(path)
    if not file:
        return None
    try:
        return os.fspath(json.loads(Path(file).read_text())["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: {file} names no base_model_name_or_path: {error!r}")


def version(path: str | None) -> list[str | list[int]]:
    """Tells a retrained model from the one that was in its folder before."""
    if not path:
        return []
    times = sorted({file.stat().st_mtime_ns for pattern in MODEL_FILES for file in Path(path).glob(pattern)})
    if not times:  # a hub id
        return [path, times]
    return [path, times, *version(base_of(path))]


def own_or_base(path: str, file: str) -> str:
    """Where to read a file that an adapter may or may not bring along."""
    base = base_of(path)
    return base if base and not has_file(path, file) else path


def load_adapter(model_class: ModelClass, path: str, base: str, dtype: str) -> tuple[Model, list[str]]:
    """The model, and the weights that neither it nor the adapter has. The adapters stay beside the weights: merged in
    half precision, most of a small change would be rounded away."""
    import peft

    config = peft.PeftConfig.from_pretrained(path)
    if config.is_prompt_learning:
        sys.exit(f"error: {path} is a {config.peft_type.value} adapter; only those that change layers can be evaluated")
    options = {}
    if model_class is AutoModelForSequenceClassification:
        if config.task_type == "CAUSAL_LM":
            sys.exit(f"error: {path} is the adapter of a language model, not of a reward model")
        options["num_labels"] = 1
    model, info = model_class.from_pretrained(
        base, revision=config.revision, dtype=dtype, output_loading_info=True, **options
    )
    saved = peft.load_peft_weights(path, device="cpu")
    missing = [key for key in info["missing_keys"] if f"base_model.model.{key}" not in saved]
    if has_file(path, "generation_config.json"):  # the run's stop ids
        model.generation_config = GenerationConfig.from_pretrained(path)
    if has_file(path, "reward_config.json"):  # the offset that reward_model.py found
        reward_config = Path(cached_file(path, "reward_config.json"))
        model.config.update(json.loads(reward_config.read_text()))
    return peft.PeftModel.from_pretrained(model, path).get_base_model(), missing


def load(model_class: ModelClass, path: str, dtype: str, spare_tokenizer: str | None = None) -> tuple[Model, Tokenizer]:
    """A whole model, or an adapter on its base model."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the scripts: with a mask it can be wrong (pytorch#196678)
    try:
        base = base_of(path)
        if base:
            model, missing = load_adapter(model_class, path, base, dtype)
        else:
            model, info = model_class.from_pretrained(path, dtype=dtype, output_loading_info=True)
            missing = info["missing_keys"]
        tokenizer = AutoTokenizer.from_pretrained(own_or_base(path, "tokenizer_config.json"))
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"error: cannot load {path}: {error}")
    if getattr(model.config.get_text_config(), "num_key_value_heads", 0) == 1:
        torch.backends.cuda.enable_mem_efficient_sdp(False)  # so can this kernel (pytorch#191937)
    if missing:
        sys.exit(f"error: {path} is no trained {type(model).__name__}: it lacks {sorted(missing)[:3]}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are missing
        if not spare_tokenizer:
            sys.exit(f"error: {path} has no tokenizer files")
        print(f"warning: {path} has no tokenizer files, and gets those of {spare_tokenizer}", file=sys.stderr)
        tokenizer = AutoTokenizer.from_pretrained(own_or_base(spare_tokenizer, "tokenizer_config.json"))
    return model.to(PartialState().device), tokenizer


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, max_length: int) -> list[int]:
    """A long prompt loses its start, but not its BOS."""
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt, verbose=False)
    elif tokenizer.chat_template:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    else:
        sys.exit(f"error: the prompts are chat messages, but {tokenizer.name_or_path} has no chat template")
    excess = max(0, len(ids) - max_length)
    if ids[0] == tokenizer.bos_token_id:
        return ids[:1] + ids[1 + excess :]
    return ids[excess:]


class Policy:
    def __init__(self, path: str, dtype: str) -> None:
        self.model, self.tokenizer = load(AutoModelForCausalLM, path, dtype)
        stops = self.model.generation_config.eos_token_id
        if not isinstance(stops, list):
            stops = [stops]
        self.stop_ids = {token for token in [self.tokenizer.eos_token_id, *stops] if token is not None}

    @torch.no_grad()
    def logprobs(self, prompt: list[int], response: list[int], temperature: float) -> torch.Tensor:
        ids = torch.tensor([prompt + response[:-1]], device=self.model.device)
        logits = self.model(ids, logits_to_keep=len(response)).logits[0, -len(response) :]  # [response, vocabulary]
        return (logits.float() / temperature).log_softmax(-1)

    def kl(self, reference: "Policy", prompt: list[int], response: list[int], temperature: float) -> float:
        """Each position's exact KL, summed. Over responses sampled at this temperature, it has the mean of the
        scripts' objective/kl and less noise."""
        ours = self.logprobs(prompt, response, temperature)
        theirs = reference.logprobs(prompt, response, temperature)
        return (ours.exp() * (ours - theirs)).sum().item()


class RewardModel:
    def __init__(self, path: str, dtype: str, spare_tokenizer: str | None = None) -> None:
        self.path = path
        self.model, self.tokenizer = load(AutoModelForSequenceClassification, path, dtype, spare_tokenizer)
        if self.model.config.num_labels != 1:
            sys.exit(f"error: {path} has {self.model.config.num_labels} outputs, and a reward model has one")
        if self.tokenizer.eos_token_id is None:
            sys.exit(f"error: {path} has no EOS token, at which its score would be read")
        self.model.config.pad_token_id = None  # read at the last token, even where the pad id is EOS

    @torch.no_grad()
    def score(self, prompt: Prompt, response: str, max_prompt_length: int) -> float:
        """Less the model's offset. It reads what its training did: a whole chat, or plain text and an EOS."""
        if isinstance(prompt, str) or not self.tokenizer.chat_template:
            ids = encode_prompt(self.tokenizer, prompt, max_prompt_length)
            ids += self.tokenizer.encode(response, add_special_tokens=False, split_special_tokens=True)
            ids.append(self.tokenizer.eos_token_id)
        elif hasattr(self.model.config, "reward_offset") and not hasattr(self.model.config, "format_version"):
            sys.exit(f"error: for chats, first run `python tools/upgrade_run.py {self.path}`")
        else:
            chat = [*prompt, {"role": "assistant", "content": response}]
            ids = self.tokenizer.apply_chat_template(chat, return_dict=False)
        context = getattr(self.model.config, "max_position_embeddings", len(ids))
        ids = ids[-context:]
        score = self.model(torch.tensor([ids], device=self.model.device)).logits.item()
        return score - getattr(self.model.config, "reward_offset", 0.0)
