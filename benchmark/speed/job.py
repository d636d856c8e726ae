"""One run of a script or of its peer: everything that both sides are told."""

from dataclasses import dataclass

from benchmark.speed.arithmetic import RLOO_K

# Passed to both sides under these names. TRL's PPO cannot clip gradients, so nobody does.
OPTIMIZER = {"learning_rate": 3e-6, "adam_epsilon": 1e-5, "weight_decay": 0.01, "max_grad_norm": 0.0}
GRPO_KL_COEF = 0.04


@dataclass(frozen=True)
class Setting:
    """The choices that change time and memory but not the update."""

    micro_batch: int
    rollout_batch: int | None = None  # responses generated at once; by default the whole batch
    checkpointing: bool = False
    compiled: bool = False

    def __str__(self) -> str:
        parts = [f"micro-batch {self.micro_batch}"]
        if self.rollout_batch:
            parts.append(f"rollout {self.rollout_batch}")
        if self.checkpointing:
            parts.append("checkpointing")
        if self.compiled:
            parts.append("compiled")
        return ", ".join(parts)


@dataclass(frozen=True)
class Job:
    script: str
    models: str  # holds policy/ and reward/
    rows: str  # exactly one global batch, so that every update of either side reads the same rows
    batch_size: int
    setting: Setting
    updates: int  # the warm-up included
    bf16: bool = False
    response_length: int = 53
    k: int = RLOO_K  # responses to each prompt, in RLOO and GRPO
    flags: str = ""  # more, for our script alone

    @property
    def accumulation(self) -> int:
        return self.batch_size // self.setting.micro_batch
