"""Count the memory of each GPU preset's stages, without a GPU: python -m benchmark.speed.memory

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
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace

import torch
import tyro
from accelerate import Accelerator
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmark.markdown import table

Args = SimpleNamespace  # the flags of any script
GPUS = 8
GB = 1e9
LIMIT = 0.9 * 80 * GB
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
SCRIPTS = ["sft", "reward_model", "dpo", "online_dpo", "rloo", "ppo", "grpo"]


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at one time."""

    def __init__(self, known: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.live = weakref.WeakKeyDictionary({tensor.untyped_storage(): 0 for tensor in known})
        self.peak = 0

    def __torch_dispatch__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = function(*args, **kwargs or {})
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor):
                self.live.setdefault(output.untyped_storage(), output.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def online_pass(script: ModuleType, args: Args, scorer: nn.Module, num_batches: int) -> tuple[nn.Module, list]:
    """An online script's network, and its arguments for so many micro-batches of the longest episodes."""
    k = args.mini_batch_size * getattr(args, "num_mini_batches", 1) // args.num_prompts
    episodes = []
    for i in range(num_batches * args.micro_batch_size):
        episodes.append(script.Sequence([i // k] * args.max_prompt_length, [0] * args.response_length, []))
    if script.__name__ != "ppo":
        return script.Policy(args, None, "", args.temperature), [episodes]
    actor = script.Actor(args, None, "", args.temperature)
    return script.ActorCritic(actor, script.Critic(args, scorer)), [episodes]


def offline_pass(script: ModuleType, args: Args, scorer: nn.Module, num_batches: int) -> tuple[nn.Module, list]:
    """An offline script's network, and its arguments for so many micro-batches of the longest rows."""
    prompt_length = args.max_prompt_length // 2  # half a prompt leaves the most to the responses
    if getattr(args, "train_on_prompt", False):
        prompt_length = 1
    num_answers = 1 if script.__name__ == "sft" else 2
    responses = [[1] * (args.max_length - prompt_length)] * num_answers
    rows = []
    for i in range(num_batches * args.per_device_train_batch_size):
        rows.append(script.Row([i] * prompt_length, responses, masks=responses))
    if script.__name__ == "reward_model":
        return script.Scorer(args, scorer), [script.sequences_of(rows)]
    encoder = SimpleNamespace(has_new_tokens=False)
    if script.__name__ == "dpo":
        return script.PairPolicy(args, encoder, ""), [rows, script.token_statistics]
    return script.LanguageModel(args, encoder, ""), [rows, script.token_losses]


def micro_batch_bytes(script: ModuleType, args: Args, shape: dict, num_layers: int, train: bool = True) -> int:
    """The activations of one pass, with gradients or frozen. The parameters' gradients are counted with the weights.
    Only the weights, and so the activations, are fake: the scripts read their ids and masks."""
    config = AutoConfig.for_model(**shape | {"num_hidden_layers": num_layers}, num_labels=1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        policy = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        scorer = AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16).eval()
    vars(script)["load_policy"] = lambda *_: policy
    vars(script)["LOGITS_PER_CHUNK"] = 2**27  # as on a GPU
    build = online_pass if hasattr(args, "response_length") else offline_pass
    network, inputs = build(script, args, scorer, 1 if train else args.frozen_batch_multiple)
    if hasattr(network, "pack"):  # share prompts as on a GPU
        vars(network.pack)["model"] = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16)

    known: list[torch.Tensor] = []
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
        known += [parameter, parameter.grad]
    with Peak(known) as memory, torch.set_grad_enabled(train):
        outputs = [each for each in tree_leaves(network(*inputs)) if torch.is_tensor(each)]
        if train:
            loss = outputs[0].sum()
            if script.__name__ == "ppo":
                loss = loss + outputs[-1].sum()  # the values
            loss.backward()
    return memory.peak


def generation_bytes(args: Args, shape: dict) -> float:
    """The KV cache, one layer's copy of it when finished rows go, and the logits."""
    num_rows = args.mini_batch_size * getattr(args, "num_mini_batches", 1) // GPUS
    num_rows = args.local_rollout_forward_batch_size or num_rows
    num_heads = shape["num_attention_heads"]
    width = shape["hidden_size"] * shape.get("num_key_value_heads", num_heads) // num_heads
    per_layer = 4 * width * num_rows * (args.max_prompt_length + args.response_length)
    return per_layer * (shape["num_hidden_layers"] + 1) + 12 * num_rows * shape["vocab_size"]


def count(script: ModuleType, args: Args, shape: dict, zero_stage: int) -> tuple[float, float]:
    """Bytes on each GPU: of the weights with their training state, and of the largest kind of work."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).num_parameters()
    num_trained = 2 if script.__name__ == "ppo" else 1
    frozen = [name for name in ("kl_coef", "beta", "reward_model_path") if getattr(args, name, None)]
    if zero_stage == 3:
        per_parameter = (18 * num_trained + 2 * len(frozen)) / GPUS
    else:
        per_parameter = (2 + 16 / GPUS) * num_trained + 2 * len(frozen)

    one = micro_batch_bytes(script, args, shape, num_layers=1)
    two = micro_batch_bytes(script, args, shape, num_layers=2)
    work: list[float] = [one + (two - one) * (shape["num_hidden_layers"] - 1)]
    if script.__name__ == "ppo":  # with few layers, the peak comes after the critic's activations are freed
        work.append(micro_batch_bytes(script, args, shape, shape["num_hidden_layers"]))
    if frozen:  # such a pass keeps no layer's activations
        work.append(micro_batch_bytes(script, args, shape, num_layers=2, train=False))
    if hasattr(args, "response_length"):
        whole_policy = 2 * size if zero_stage == 3 else 0
        work.append(generation_bytes(args, shape) + whole_policy)
    return per_parameter * size, max(work)


def main() -> None:
    Accelerator(cpu=True)
    rows = []
    largest = 0.0
    for task, preset in PRESETS:
        environment = {"PATH": os.environ["PATH"], "DRY_RUN": "1", "GPUS": str(GPUS)}
        commands = subprocess.check_output(["bash", f"benchmark/{task}.sh", preset], env=environment, text=True)
        cells = dict.fromkeys(SCRIPTS, "")
        for stage, name, flags in re.findall(r"^accelerate launch .*?zero(\d).*? (\w+)\.py (.*)$", commands, re.M):
            script = importlib.import_module(name)
            args = tyro.cli(script.Args, args=shlex.split(flags), use_underscores=True)
            args.derive_sizes(GPUS, 1)
            args.zero_stage = None  # one process's pass, which waits for no other
            state, work = count(script, SimpleNamespace(**vars(args)), SHAPES[preset], int(stage))
            cells[name] = f"{state / GB:.0f} + {work / GB:.0f}"
            largest = max(largest, state + work)
        rows.append([f"{task} {preset}", *cells.values()])
    print(table(["Preset", *SCRIPTS], rows))
    if largest > LIMIT:
        sys.exit(f"error: a stage needs more than {LIMIT / GB:.0f} GB")


if __name__ == "__main__":
    main()
