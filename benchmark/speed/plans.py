"""The global batch of each comparison, and the settings that each side tries."""

import math
from dataclasses import dataclass

from benchmark.speed.arithmetic import GROUPED, RLOO_K
from benchmark.speed.job import Setting


@dataclass(frozen=True)
class Plan:
    batch_size: int
    ours: list[Setting]
    peer: list[Setting]


# Batches small enough for two cores, and the fastest of the settings tried for them there.
CPU_PLANS = {
    "sft": Plan(8, [Setting(1)], [Setting(1)]),
    "reward_model": Plan(8, [Setting(1)], [Setting(1)]),
    "dpo": Plan(4, [Setting(1)], [Setting(1)]),
    "rloo": Plan(8, [Setting(RLOO_K)], [Setting(1, RLOO_K)]),
    "online_dpo": Plan(8, [Setting(1)], [Setting(2)]),
    "ppo": Plan(8, [Setting(1)], [Setting(2)]),
    "grpo": Plan(8, [Setting(1)], [Setting(1)]),
}
GPU_BATCH_SIZE = 64


def lean(script: str, k: int) -> Setting:
    """The peer's least memory. Online DPO generates without a cache under checkpointing, and PPO ignores the option."""
    if script in GROUPED:
        return Setting(1, rollout_batch=k, checkpointing=True)
    if script == "ppo":
        return Setting(1, rollout_batch=1)
    if script == "online_dpo":
        return Setting(1)
    return Setting(1, checkpointing=True)


def search_plan(script: str, batch_size: int, k: int) -> Plan:
    """Every power of two that divides the batch, as micro-batch of both sides and as the peer's rollout batch."""
    sizes = [2**n for n in range(batch_size.bit_length()) if batch_size % 2**n == 0]
    ours = [Setting(size) for size in sizes]
    peer = [Setting(size) for size in sizes]
    least_rollout_batch = lean(script, k).rollout_batch
    if least_rollout_batch:
        for size in sizes:
            rollout_batch = math.lcm(size, least_rollout_batch)
            if rollout_batch < batch_size:
                peer.append(Setting(size, rollout_batch))
    return Plan(batch_size, ours, peer)
