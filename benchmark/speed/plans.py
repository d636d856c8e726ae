"""The global batch of each comparison, and the settings that each side tries."""

from dataclasses import dataclass

from benchmark.speed.arithmetic import PASSES, RLOO_K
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
}
GPU_BATCH_SIZE = 64

# The peer's least memory. Online DPO generates without a cache under checkpointing, and PPO ignores the option.
LEAN = {script: Setting(1, checkpointing=True) for script in PASSES} | {
    "rloo": Setting(1, rollout_batch=RLOO_K, checkpointing=True),
    "online_dpo": Setting(1),
    "ppo": Setting(1, rollout_batch=1),
}


def search_plan(script: str, batch_size: int) -> Plan:
    """Every power of two that divides the batch, as micro-batch of both sides and as the peer's rollout batch."""
    sizes = [2**n for n in range(batch_size.bit_length()) if batch_size % 2**n == 0]
    ours = [Setting(size) for size in sizes if script != "rloo" or size % RLOO_K == 0]
    peer = [Setting(size) for size in sizes]
    if script in ("rloo", "ppo"):
        least = RLOO_K if script == "rloo" else 1
        peer += [Setting(size, max(size, least)) for size in sizes if max(size, least) < batch_size]
    return Plan(batch_size, ours, peer)
