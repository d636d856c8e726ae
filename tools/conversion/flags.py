"""The choices that a user can make. A script's request makes none."""

from dataclasses import dataclass, field


@dataclass
class Flags:
    """convert_data.py's --help says what each does."""

    rename: dict[str, str] = field(default_factory=dict)
    drop: list[str] = field(default_factory=list)
    prepend: list[str] = field(default_factory=list)
    append: list[str] = field(default_factory=list)
    keep: dict[str, str] = field(default_factory=dict)
    leave: list[str] = field(default_factory=list)
    as_chat: bool = False
    shared_start: bool = False
    no_reasoning: bool = False
    no_call_text: bool = False
    system_to_user: bool = False
    arguments_as_text: bool = False
