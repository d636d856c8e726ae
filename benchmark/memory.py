"""Count the memory of each GPU preset's stages, without a GPU: python -m benchmark.memory

The recipes' own commands give the sizes. The scripts' own forward passes run on fake tensors in bf16, on a micro-batch
of the longest rows, with one layer and with two; more layers add as much again. Weights and optimizer state are
calculated.
"""

import importlib
import os
import re
import shlex
import subprocess
import sys
import weakref
from typing import Any

import torch
import tyro
from accelerate import Accelerator
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmark.markdown import table

GPUS, GB, LIMIT = 8, 1e9, 0.9 * 80e9
PYTHIA = dict(model_type="gpt_neox", vocab_size=50432, max_position_embeddings=2048)
QWEN = dict(model_type="qwen2", vocab_size=151936, num_key_value_heads=2, tie_word_embeddings=True)
SHAPES: dict[str, dict] = {
    "1b": PYTHIA | dict(num_hidden_layers=16, hidden_size=2048, intermediate_size=8192, num_attention_heads=8),
    "2.8b": PYTHIA | dict(num_hidden_layers=32, hidden_size=2560, intermediate_size=10240, num_attention_heads=32),
    "6.9b": PYTHIA | dict(num_hidden_layers=32, hidden_size=4096, intermediate_size=16384, num_attention_heads=32),
    "1.5b": QWEN | dict(num_hidden_layers=28, hidden_size=1536, intermediate_size=8960, num_attention_heads=12),
}
PRESETS = [(task, size) for task in ("tldr", "hh") for size in ("1b", "2.8b", "6.9b")]
PRESETS += [("ultrafeedback", "1.5b"), ("gsm8k", "1.5b")]
MODELS = {"sft": (1, 0), "reward_model": (1, 0), "dpo": (1, 1), "online_dpo": (1, 2), "rloo": (1, 2), "ppo": (2, 2)}


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at one time."""

    def __init__(self, known: list[torch.Tensor]) -> None:
        super().__init__()
        self.live = weakref.WeakKeyDictionary({tensor.untyped_storage(): 0 for tensor in known})
        self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **kwargs or {})
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, torch.Tensor):
                self.live.setdefault(output.untyped_storage(), output.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def micro_batch_bytes(script: Any, args: Any, shape: dict, train: bool = True) -> int:
    """The activations of one pass, with gradients or frozen. The parameters' gradients are counted with the weights."""
    config, name = AutoConfig.for_model(**shape, num_labels=1), script.__name__
    script.LOGITS_PER_CHUNK = 2**27  # as on a GPU
    with FakeTensorMode(allow_non_fake_inputs=True):
        policy, scorer = (
            kind.from_config(config, dtype=torch.bfloat16).eval()
            for kind in (AutoModelForCausalLM, AutoModelForSequenceClassification)
        )
        policy.fast_head = policy.share_prompts = scorer.share_prompts = True
        if name in ("sft", "reward_model", "dpo"):  # half a prompt leaves the most tokens to the responses
            prompt, k, count = args.max_prompt_length // 2, 1 + (name != "sft"), args.per_device_train_batch_size
            response = args.max_length - prompt
        else:
            prompt, response = args.max_prompt_length, args.response_length
            k, count = args.per_device_samples, args.per_device_prompts
        count *= 1 if train else args.frozen_batch_multiple
        rows = [script.Row([0] * prompt, [[0] * response] * k, {"trained": range(1, prompt + response)})] * count
        forward = {
            "sft": lambda: script.LanguageModel(policy)(rows),
            "reward_model": lambda: script.Scorer(scorer)(rows)[0],
            "dpo": lambda: script.PairPolicy(policy)(rows)[0],
            "ppo": lambda: script.ActorCritic(script.Policy(policy, 0.7, response), script.Scorer(scorer, response))(
                rows
            ),
        }.get(name, lambda: script.Policy(policy, 0.7, response)(rows))
        parameters = [*policy.parameters(), *scorer.parameters()]
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        with Peak(parameters + [parameter.grad for parameter in parameters]) as memory:
            if train:
                forward().sum().backward()
            else:
                torch.no_grad()(forward)()
    return memory.peak


def count(script: Any, args: Any, shape: dict, zero_stage: int) -> tuple[float, float, float]:
    """Bytes on each GPU: of the weights with their training state, of a training pass, and of the frozen work."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).num_parameters()
    trained, frozen = MODELS[script.__name__]
    state = (18 * trained + 2 * frozen) / GPUS if zero_stage == 3 else (2 + 16 / GPUS) * trained + 2 * frozen
    layers = shape["num_hidden_layers"]
    one, two = (micro_batch_bytes(script, args, shape | {"num_hidden_layers": n}) for n in (1, 2))
    generation = frozen_pass = 0.0
    if frozen:  # such a pass keeps no layer's activations
        frozen_pass = micro_batch_bytes(script, args, shape | {"num_hidden_layers": 2}, train=False)
    if hasattr(args, "response_length"):  # the cache, its copy when finished rows go, and under ZeRO-3 a whole policy
        rows = args.local_rollout_forward_batch_size or args.num_prompts * args.num_samples // GPUS
        width = shape["hidden_size"] * shape.get("num_key_value_heads", 0) // shape["num_attention_heads"]
        cache = 4 * layers * (width or shape["hidden_size"]) * rows * (args.max_prompt_length + args.response_length)
        generation = cache * (1 + 1 / layers) + 12 * rows * shape["vocab_size"] + 2 * size * (zero_stage == 3)
    return state * size, one + (two - one) * (layers - 1), max(generation, frozen_pass)


def main() -> None:
    Accelerator(cpu=True)
    rows, fits = [], True
    for task, preset in PRESETS:
        environment = {"PATH": os.environ["PATH"], "DRY_RUN": "1", "GPUS": str(GPUS)}
        commands = subprocess.check_output(["bash", f"benchmark/{task}.sh", preset], env=environment, text=True)
        cells = dict.fromkeys(MODELS, "")
        for stage, name, flags in re.findall(r"^accelerate launch .*?zero(\d).*? (\w+)\.py (.*)$", commands, re.M):
            script = importlib.import_module(name)
            args = tyro.cli(script.Args, args=shlex.split(flags), use_underscores=True)
            args.derive_sizes(GPUS, 1)
            state, training, rollout = count(script, args, SHAPES[preset], int(stage))
            cells[name] = f"{state / GB:.0f} + {max(training, rollout) / GB:.0f}"
            fits &= state + max(training, rollout) <= LIMIT
        rows.append([f"{task} {preset}", *cells.values()])
    print(table(["Preset", *MODELS], rows))
    sys.exit(0 if fits else f"error: a stage needs more than {LIMIT / GB:.0f} GB")


if __name__ == "__main__":
    main()
