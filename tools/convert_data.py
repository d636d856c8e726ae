"""Rewrite a dataset as JSON lines in the form that the scripts take. It needs no model, and leaves its input as it is.

    python tools/convert_data.py chats.csv
    python tools/convert_data.py my/dataset --split test --rename title=prompt --append input

A script runs this by itself when its data is not plain, and what has one meaning is converted unasked. For the rest it
stops, and names the flag for each choice: run it yourself to make that choice.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # with `python -m`, this folder is not on the path
from conversion import by_hand, request  # noqa: E402
from conversion.flags import Flags  # noqa: E402

LISTS = {
    "--rename": ("OLD=NEW", "rename a column, or an unknown role or key"),
    "--drop": ("NAME", "leave out a column, or an unknown key of messages"),
    "--prepend": ("COLUMN", "put its text and a blank line before the prompt"),
    "--append": ("COLUMN", "put a blank line and its text after the prompt"),
    "--keep": ("COLUMN=VALUE", "keep only these rows, without that column"),
    "--leave": ("COLUMN", "leave it as it is, for a script or a reward function that reads it"),
}
SWITCHES = {
    "--as_chat": "make a text prompt the user's message",
    "--shared_start": "a pair's prompt is the words that both answers start with",
    "--no_reasoning": "leave out the assistant's reasoning",
    "--no_call_text": "leave out the text beside a tool call",
    "--system_to_user": "move system text into the user's last turn",
    "--arguments_as_text": "for templates such as DeepSeek-V3's",
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("name", nargs="?", help="a file, a folder or a hub id, as for --dataset_name")
    source.add_argument("--request", action="store_true", help="answer a script's request on stdin (docs/data.md)")
    parser.add_argument("--split", help="the split of a folder or a hub id (train), or a slice such as train[:100]")
    parser.add_argument("--config", help="the dataset's configuration")
    parser.add_argument("--out", type=Path, help="the file to write (a new one in converted/)")
    for flag, (metavar, meaning) in LISTS.items():
        parser.add_argument(flag, metavar=metavar, help=meaning, nargs="+", action="extend", default=[], type=str.lower)
    for flag, meaning in SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    return parser.parse_args()


def as_mapping(pairs: list[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        sys.exit("error: write --rename OLD=NEW, and --keep COLUMN=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def main(args: argparse.Namespace) -> None:
    if args.request:
        request.main(sys.stdin.read())
        return
    flags = Flags(
        rename=as_mapping(args.rename),
        drop=args.drop,
        prepend=args.prepend,
        append=args.append,
        keep=as_mapping(args.keep),
        leave=args.leave,
        as_chat=args.as_chat,
        shared_start=args.shared_start,
        no_reasoning=args.no_reasoning,
        no_call_text=args.no_call_text,
        system_to_user=args.system_to_user,
        arguments_as_text=args.arguments_as_text,
    )
    by_hand.main(args.name, args.config, args.split, args.out, flags)


if __name__ == "__main__":
    main(parse_args())
