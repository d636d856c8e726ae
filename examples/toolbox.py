"""Tools from plain Python functions, as an environment for `grpo.py --env_fn`. See docs/rewards.md."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future

from transformers.utils import get_json_schema

from examples.call_formats import QWEN, format_of, read_calls


class Toolbox:
    """Answers the calls in the policy's last turn, in their order. A turn without a call ends the episode.

    Each function needs type hints and a docstring with `Args:`, from which `schemas` is made for the `tools` column.
    Calls are read in the format of `model`'s chat template, or else in that of Qwen2.5 and Qwen3. A call that fails, or
    takes more than `timeout` seconds, is the policy's mistake: it gets a message, and the run goes on.
    """

    def __init__(self, functions: list[Callable], model: str | None = None, timeout: float = 10.0) -> None:
        self.functions = {function.__name__: function for function in functions}
        if len(self.functions) < len(functions):
            raise ValueError("two tools have the same name")
        self.schemas = [get_json_schema(function) for function in functions]
        self.call_format = format_of(model) if model else QWEN
        self.timeout = timeout

    async def __call__(self, completion: list[dict], **columns: object) -> list[dict] | None:
        if isinstance(completion, str):
            raise TypeError("tools need a chat: write each `prompt` as a list of messages")
        try:
            calls = read_calls(completion[-1]["content"], self.call_format, self.schemas)
        except (ValueError, RecursionError):
            return [tool_message("unknown", "error: the tool call is not well formed")]
        return [await self.answer(call) for call in calls] or None

    async def answer(self, call: dict) -> dict:
        name = call["name"]
        if name not in self.functions:
            return tool_message("unknown", f"error: there is no such tool, only {', '.join(self.functions)}")
        try:
            async with asyncio.timeout(self.timeout):
                return tool_message(name, await outcome(self.functions[name], call.get("arguments", {})))
        except TimeoutError:
            return tool_message(name, f"error: no result within {self.timeout:g} seconds")


async def outcome(function: Callable, arguments: dict) -> str:
    """What a function returns, as text or JSON, or else what it raises."""
    try:
        result = await in_thread(function, arguments)
        if inspect.isawaitable(result):
            result = await result
    except (Exception, SystemExit) as error:
        return f"error: {str(error) or type(error).__name__}"
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def in_thread(function: Callable, arguments: dict) -> asyncio.Future:
    """Python cannot stop a thread. So each call gets its own, as a daemon: one that hangs holds up no call or exit."""
    future: Future = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(**arguments))
        except (SystemExit, StopIteration) as error:  # asyncio cannot pass these on
            future.set_exception(RuntimeError(repr(error)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(future)


def tool_message(name: str, content: str) -> dict:
    """A JSON argument may hold half of a surrogate pair, which no tokenizer takes."""
    return {"role": "tool", "name": name, "content": content.encode(errors="replace").decode()}
