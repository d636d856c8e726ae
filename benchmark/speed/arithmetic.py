"""Tokens and FLOPs of one update: what the algorithm needs, and what a run's token counts would cost on a GPU."""

from dataclasses import dataclass

PPO_EPOCHS = 4
RLOO_K = 4
GROUPED = ("rloo", "grpo")  # their batch counts responses, k to a prompt


@dataclass(frozen=True)
class Shape:
    """A GPT-NeoX model. Its feed-forward layers are four times as wide as `hidden`."""

    layers: int
    hidden: int
    heads: int
    vocabulary: int


SHAPES = {
    "tiny": Shape(layers=2, hidden=64, heads=2, vocabulary=16384),
    "pythia-70m": Shape(layers=6, hidden=512, heads=8, vocabulary=50304),
    "pythia-1b": Shape(layers=16, hidden=2048, heads=8, vocabulary=50304),
}


@dataclass(frozen=True)
class Passes:
    """How often an update has to read each token: with gradients and without, in a backbone and in the head."""

    train: int
    inference: int
    head_train: int
    head_inference: int


PASSES = {
    "sft": Passes(1, 0, 1, 0),
    "reward_model": Passes(1, 0, 0, 0),
    "dpo": Passes(1, 1, 1, 1),  # inference: the reference
    "rloo": Passes(1, 3, 1, 2),  # generation, the reference and the reward model
    "grpo": Passes(1, 2, 1, 2),  # a function gives its reward
    "online_dpo": Passes(1, 3, 1, 2),
    "ppo": Passes(2 * PPO_EPOCHS, 4, PPO_EPOCHS, 2),  # the value model too, before the epochs and in each
}


@dataclass(frozen=True)
class Tokens:
    """Token positions that went through a backbone, with gradients and without."""

    train: float
    inference: float

    @property
    def total(self) -> float:
        return self.train + self.inference


# One entry per prompt: its length, and the lengths of its responses, EOS included.
Lengths = list[tuple[int, list[int]]]


def response_tokens(lengths: Lengths) -> int:
    return sum(sum(responses) for _, responses in lengths)


def batch_tokens(lengths: Lengths) -> int:
    """Each prompt once, each response once, and no padding."""
    return sum(prompt for prompt, _ in lengths) + response_tokens(lengths)


def needed_tokens(script: str, lengths: Lengths) -> Tokens:
    return Tokens(PASSES[script].train * batch_tokens(lengths), PASSES[script].inference * batch_tokens(lengths))


def padding_share(script: str, lengths: Lengths, computed: Tokens) -> float:
    """The share of the training passes' tokens that were not needed: padding, and any repeated prompts."""
    return 1 - needed_tokens(script, lengths).train / computed.train


def flops(shape: Shape, lengths: Lengths, backbone: Tokens, head_positions: float) -> float:
    """A backward pass costs two forward passes. `head_positions` is already in units of forward passes."""
    attended = 0.0  # pairs of a token and a position that it attends to
    for prompt, responses in lengths:
        attended += prompt * (prompt + 1) / 2
        for response in responses:
            attended += response * prompt + response * (response + 1) / 2
    context = attended / batch_tokens(lengths)
    per_token = shape.layers * (24 * shape.hidden**2 + 4 * shape.hidden * context)
    backbone_flops = per_token * (3 * backbone.train + backbone.inference)
    head_flops = 2 * shape.hidden * shape.vocabulary * head_positions
    return backbone_flops + head_flops


def useful_flops(script: str, shape: Shape, lengths: Lengths) -> float:
    passes = PASSES[script]
    head = (3 * passes.head_train + passes.head_inference) * response_tokens(lengths)
    return flops(shape, lengths, needed_tokens(script, lengths), head)


def gpu_flop_ratio(script: str, shape: Shape, lengths: Lengths, ours: Tokens, peer: Tokens) -> float:
    """TRL's FLOPs over ours at `shape`, from the backbone tokens of both and the heads as they run on a GPU."""
    passes = PASSES[script]
    responses = response_tokens(lengths)
    # A chunked head reads response positions only, and repeats its forward pass during the backward pass.
    chunked = (4 * passes.head_train + passes.head_inference) * responses
    our_head = chunked
    if script == "ppo":
        our_head += responses  # the pass for old log-probabilities
    peer_head: float = chunked
    if script == "rloo":
        peer_head += responses  # the same, in TRL's RLOO
    if script in ("online_dpo", "ppo"):  # these two build the logits at every position, in training and the reference
        peer_head = (3 * passes.head_train + 1) * peer.train / passes.train + responses
    return flops(shape, lengths, peer, peer_head) / flops(shape, lengths, ours, our_head)
