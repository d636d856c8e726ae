"""The small files that older reward models and adapters need today. No weight is touched."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, GenerationConfig
from transformers import PreTrainedTokenizerBase as Tokenizer

from .changes import Changes, as_json
from .records import FORMAT_VERSION, Problem, Record

HEADER = "{# Ends the last turn at its stop token, as this reward model was trained. #}\n"
MARKED_CHAT = [
    {"role": "user", "content": "~0~"},
    {"role": "assistant", "content": "~1~"},
    {"role": "user", "content": "~2~"},
]


def load_tokenizer(name: str | Path, revision: str | None = None) -> Tokenizer:
    try:
        return AutoTokenizer.from_pretrained(name, revision=revision, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):
        raise Problem(f"it needs the tokenizer of {name}: run this from where the run was started") from None


def after_the_answer(tokenizer: Tokenizer, num_messages: int) -> str:
    """What the template writes after the assistant's text, up to the end or the next message's text."""
    text = tokenizer.apply_chat_template(MARKED_CHAT[:num_messages], tokenize=False)
    return text.split("~1~")[1].split("~2~")[0]


def declared_stops(tokenizer: Tokenizer, models: list[str]) -> list[int]:
    ids = [tokenizer.eos_token_id]
    for model in models:
        for file in ("generation_config.json", "config.json"):
            with suppress(OSError):
                config = GenerationConfig.from_pretrained(model, file, local_files_only=True)
                ids += np.ravel(config.eos_token_id or []).tolist()
    return ids


def stop_token(tokenizer: Tokenizer, models: list[str], ending: str, between: str) -> str:
    """The token at which older reward models read their score. The texts follow a last answer, and an earlier one."""
    stops = declared_stops(tokenizer, models)
    ending_ids = tokenizer.encode(ending, add_special_tokens=False)
    between_ids = tokenizer.encode(between, add_special_tokens=False)
    closing = [i for i in between_ids if i in stops]
    if not closing:  # the marker that ends a turn is not always a declared EOS
        special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        markers = [i for i in ending_ids if i in special]
        stops += markers[:1]
    written = [i for i in ending_ids if i in stops]
    best_first = written + closing + stops
    return tokenizer.convert_ids_to_tokens(best_first[0])


def ending_at_stop(tokenizer: Tokenizer, models: list[str]) -> str | None:
    """The chat template, made to end a chat at that token, or None if it needs no change."""
    try:
        ending = after_the_answer(tokenizer, 2)
        between = after_the_answer(tokenizer, 3)
    except Exception:  # there is no template, or none with which a chat could have been trained
        return None
    template = tokenizer.get_chat_template()
    if template.startswith(HEADER):
        return template

    stop = stop_token(tokenizer, models, ending, between)
    _, found, afterword = ending.partition(stop)
    if found and not afterword:
        return None
    mended = f"text.removesuffix({afterword!r})" if found else f"text + {stop!r}"
    body = "{% set text %}\n" + template.removesuffix("\n") + "{%+ endset %}\n"
    answered = "messages[-1]['role'] == 'assistant' and not add_generation_prompt"
    return HEADER + body + "{{ " + f"{mended} if {answered} else text" + " }}"


def upgrade_reward_model(folder: Path, trained_from: list[str]) -> Changes:
    """Its template loses what it wrote after the last stop token, so that anyone's `apply_chat_template` suits it."""
    changes: Changes = {}
    for path in (folder / "config.json", folder / "reward_config.json"):
        config = json.loads(path.read_text()) if path.exists() else {}
        if "reward_offset" not in config or "format_version" in config:
            continue
        template = ending_at_stop(load_tokenizer(folder), [*trained_from, str(folder)])
        if template:
            changes[folder / "chat_template.jinja"] = template.encode()
        changes[path] = as_json(config | {"format_version": FORMAT_VERSION})
    return changes


def template_to_train_with(folder: Path, record: Record) -> Changes:
    """A reward model's run goes on with that template too. It comes with its tokenizer, as it may have added tokens."""
    saved = [path.parent for path in folder.glob("checkpoint-*/tokenizer_config.json")]
    base = record["model_name_or_path"]
    tokenizer = load_tokenizer(saved[0]) if saved else load_tokenizer(base, record["model_revision"])
    template = ending_at_stop(tokenizer, [base])
    if not template:
        return {}
    tokenizer.chat_template = template
    record.pop("chat_template_path_fingerprint", None)
    record["chat_template_path"] = str(folder / "template")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return {folder / "template" / path.name: path.read_bytes() for path in Path(scratch).iterdir()}


def upgrade_adapter(folder: Path, record: Record) -> Changes:
    """It learns what its base was and how that was held, and where a merged base lies now."""
    path = folder / "adapter_config.json"
    if not path.exists():
        return {}
    base = {
        "dtype": record["dtype"],
        "load_in_4bit": record["load_in_4bit"],
        "fingerprint": record.get("model_name_or_path_fingerprint"),
    }
    changes: Changes = {folder / "base.json": as_json(base)}
    config = json.loads(path.read_text())
    merged = folder.parent / Path(config["base_model_name_or_path"]).name
    if merged.name.startswith("merged-") and merged.is_dir():
        changes[path] = as_json(config | {"base_model_name_or_path": str(merged)})
    return changes
