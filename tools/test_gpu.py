"""Run every script on tiny models in 16 bits, hold each against its fp32 run, and print a table.

It needs no network. It adds --torch_compile, and where they are installed vLLM and ZeRO (on two GPUs, if it can).
Without a GPU it runs on the CPU, in bf16, with no compiler and no ZeRO.
"""

import contextlib
import functools
import importlib
import io
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
import tyro
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).resolve().parent.parent
OFFLINE = ["sft", "reward_model", "dpo"]
ONLINE = ["online_dpo", "rloo", "ppo", "grpo"]
GPUS = torch.cuda.device_count()
ZERO_PROCESSES = min(GPUS, 2)
LEAST_COSINE = 0.8


def write_inputs(folder: Path) -> None:
    """Few words, so that 16-bit rounding seldom changes a sample. Heads are grouped, as in most models."""
    words = ["<eos>", "a", "b", "c", "d"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = dict(hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.LlamaConfig(vocab_size=5, num_key_value_heads=2, eos_token_id=0, num_labels=1, **sizes)
    torch.manual_seed(0)
    for name, kind in {"policy": "LlamaForCausalLM", "reward": "LlamaForSequenceClassification"}.items():
        getattr(transformers, kind)(config).save_pretrained(folder / name)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", pad_token="d")
        tokenizer.save_pretrained(folder / name)
    rng = random.Random(0)
    letters = {"prompt": "abcd", "completion": "ab", "chosen": "ab", "rejected": "cd"}
    rows = [
        {key: " ".join(rng.choices(each, k=rng.randint(2, 16))) for key, each in letters.items()} for _ in range(64)
    ]
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text("def f(completions, **_): return [text.count('a') for text in completions]")


def flags_for(folder: Path, script: str, out: Path, processes: int) -> list[str]:
    flags = f"--per_device_train_batch_size 4 --gradient_accumulation_steps {2 // processes}"
    flags += " --learning_rate 2e-4 --adam_epsilon 1e-3"
    if script in OFFLINE:
        flags += " --max_steps 12"
    else:
        flags += " --total_episodes 96 --response_length 8 --temperature 1"
    if script == "ppo":
        flags += " --num_ppo_epochs 1"
    paths = {"model_name_or_path": start_of(folder, script), "dataset_name": folder / "data", "output_dir": out}
    if script == "grpo":
        paths["reward_fn"] = folder / "reward.py:f"
    elif script in ONLINE:
        paths["reward_model_path"] = folder / "reward"
    return [f"--{flag}={path}" for flag, path in paths.items()] + flags.split()


def start_of(folder: Path, script: str) -> Path:
    return folder / ("reward" if script == "reward_model" else "policy")


def run_here(script: str, words: list[str], precision: str) -> None:
    """In this process, which spares the imports. fp16's usual loss scale would skip steps that the fp32 run takes."""
    AcceleratorState._reset_state(reset_partial_state=True)  # accelerate keeps one precision a process
    GradientState._reset_state()
    module = importlib.import_module(script)
    scaler = partial(torch.amp.GradScaler, init_scale=64.0)
    with patch.dict(os.environ, ACCELERATE_MIXED_PRECISION=precision), patch("torch.amp.GradScaler", scaler):
        with contextlib.redirect_stdout(io.StringIO()):
            module.main(tyro.cli(module.Args, args=words, use_underscores=True))


def launch(script: str, words: list[str], precision: str, zero_stage: int | None) -> None:
    command = [sys.executable, "-m", "accelerate.commands.launch", f"--mixed_precision={precision}"]
    if zero_stage:
        command.append(f"--config_file={ROOT}/benchmark/configs/zero{zero_stage}.yaml")
    command += [f"--num_processes={ZERO_PROCESSES if zero_stage else 1}", str(ROOT / f"{script}.py"), *words]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])


def train(folder: Path, script: str, flags: str, precision: str, zero_stage: int | None = None) -> torch.Tensor:
    """How far each weight of the backbone moves."""
    out = Path(tempfile.mkdtemp(dir=folder))
    words = flags_for(folder, script, out, ZERO_PROCESSES if zero_stage else 1) + flags.split()
    if zero_stage or "vllm" in flags or "compile" in flags:  # these leave their marks on a process
        launch(script, words, precision, zero_stage)
    else:
        run_here(script, words, precision)
    before = load_file(start_of(folder, script) / "model.safetensors")
    after = load_file(out / "model.safetensors")
    if zero_stage:  # DeepSpeed starts from rounded weights
        before = {key: weight.bfloat16() for key, weight in before.items()}
    return torch.cat([(after[key] - before[key]).flatten() for key in before if ".layers." in key])


def cases() -> Iterator[tuple[str, str, str, int | None]]:
    """Each script, flags, precision and ZeRO stage that this machine can run."""
    for script, flags in itertools.product(OFFLINE + ONLINE, ["", "--lora_r 4"]):
        for precision in ["bf16", "fp16"] if GPUS else ["bf16"]:
            yield script, flags, precision, None
    for script in ("dpo", "ppo"):
        if GPUS:
            yield script, "--torch_compile", "bf16", None
        if GPUS and find_spec("deepspeed"):
            yield script, "", "bf16", 2
            yield script, "", "bf16", 3
    if find_spec("vllm"):
        yield "grpo", "--use_vllm --vllm_gpu_memory_utilization 0.1", "bf16", None


def main() -> None:
    sys.path.insert(0, str(ROOT))
    device = f"{GPUS} × {torch.cuda.get_device_name()}" if GPUS else "No GPU: this ran on the CPU, in bf16 alone"
    print(f"{device}; torch {torch.__version__}; transformers {transformers.__version__}")
    print("Not installed, so not run:", [name for name in ("deepspeed", "vllm") if not find_spec(name)])
    print(f"The cosine between a run's change of weights and that in fp32; under {LEAST_COSINE} fails.")
    failed = False
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        write_inputs(Path(scratch))
        change = functools.cache(partial(train, Path(scratch)))
        for script, flags, precision, stage in cases():
            line = f"{script}.py {flags}"
            if stage:
                line += f"ZeRO-{stage} on {ZERO_PROCESSES}"
            try:
                exact = change(script, flags.removeprefix("--torch_compile"), "no")
                cosine = torch.cosine_similarity(exact, change(script, flags, precision, stage), dim=0).item()
                passed = cosine >= LEAST_COSINE
                outcome = f"{cosine:.3f}"
            except (Exception, SystemExit) as error:
                passed = False
                outcome = f"{type(error).__name__}: {error}"
            print(f"{line:30} {precision}  {outcome}  {'ok' if passed else 'FAILED'}", flush=True)
            failed |= not passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
