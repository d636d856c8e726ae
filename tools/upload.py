"""Upload a finished run to a private repository on the hub. The scripts run this for --push_to_hub.

python tools/upload.py runs/sft    # to YOUR_NAME/sft

The model, tokenizer, adapter, script and metrics.jsonl go, with no local path. Nothing else in the folder does.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import sys
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

# With the run's script, these are all that is uploaded: from the top of the folder, and from adapter/.
UPLOADS = [
    "config.json",
    "generation_config.json",
    "reward_config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "base.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "metrics.jsonl",
]
SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"error: {problem}")


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:900] or repr(error)


def read_record(folder: Path) -> dict:
    """The run's args.json, which a run that has only just started does not have."""
    path = folder / "args.json"
    if not path.exists():
        return {}
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {path} is damaged: {one_line(error)}")


def write_record(folder: Path, record: dict) -> None:
    partial = folder / "args.partial"
    partial.write_text(json.dumps(record, indent=2), encoding="utf-8")
    partial.replace(folder / "args.json")


def open_repository(folder: Path, hub_model_id: str | None, pushed_to: str | None) -> tuple[str, list[str]]:
    """Create the repository if it is new, and check that this run may go there. Returns its full name and its files."""
    api = HfApi()
    name = hub_model_id or folder.name
    try:
        name = api.create_repo(name, private=True, exist_ok=True).repo_id
        api.auth_check(name, write=True)  # create_repo accepts a read-only token if the repository exists
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403):
            raise
        raise PermissionError(
            f"your token cannot write to {name}: give one that can to `hf auth login`, or in HF_TOKEN. {error}"
        ) from error

    info = api.model_info(name)
    files = [sibling.rfilename for sibling in info.siblings or [] if sibling.rfilename != ".gitattributes"]
    if not info.private:
        raise ValueError(f"{name} is public: give another --hub_model_id")
    if files and not hub_model_id and name != pushed_to:
        raise ValueError(
            f"{name} holds another run: give --hub_model_id, with a new name, or with this one to replace it"
        )
    return name, files


def is_upload(path_in_repo: str) -> bool:
    name = path_in_repo.removeprefix("adapter/")
    return name in UPLOADS or SHARD.fullmatch(name) is not None


def files_to_upload(folder: Path, script_sha256: str | None) -> dict[str, Path | bytes]:
    """Each file's name in the repository, with its path or its content."""
    files: dict[str, Path | bytes] = {}
    for path in [*folder.glob("*"), *folder.glob("adapter/*")]:
        path_in_repo = path.relative_to(folder).as_posix()
        if is_upload(path_in_repo):
            files[path_in_repo] = path

    adapter_config = folder / "adapter/adapter_config.json"
    if adapter_config.exists():  # "/home/me/models/base" becomes "base"
        files["adapter/adapter_config.json"] = re.sub(rb'"/[^"]*/', b'"', adapter_config.read_bytes())

    for path in sorted(folder.glob("*.py")):
        if hashlib.sha256(path.read_bytes()).hexdigest() == script_sha256:
            files[path.name] = path
            break
    else:
        print(f"no script is uploaded, as {folder} no longer holds the one that ran")
    return files


def upload(folder: Path, hub_model_id: str | None, record: dict) -> None:
    """Replace the repository's model in one commit. `upload_folder` may make several, and so leave half a model."""
    name, old_files = open_repository(folder, hub_model_id, record.get("pushed_to"))
    files = files_to_upload(folder, record.get("script_sha256"))
    deletions = [CommitOperationDelete(path) for path in old_files if is_upload(path) and path not in files]
    additions = [CommitOperationAdd(path, content) for path, content in files.items()]
    HfApi().create_commit(name, [*deletions, *additions], commit_message="Train")
    write_record(folder, record | {"pushed_to": name})
    print(f"uploaded {folder} to {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="a run's --output_dir")
    parser.add_argument("--hub_model_id", help="the repository's name, if not the folder's; its model is replaced")
    parser.add_argument("--check", action="store_true", help="only create the repository, and check that it will do")
    args = parser.parse_args()
    folder = Path(os.path.abspath(args.folder))
    require(folder.is_dir(), f"there is no folder {args.folder}")
    record = read_record(folder)

    if args.check:
        try:
            open_repository(folder, args.hub_model_id, record.get("pushed_to"))
        except Exception as error:
            sys.exit(f"error: --push_to_hub: {one_line(error)}")
        return

    require(record, f"{args.folder} has no args.json: give a run's --output_dir")
    require(record.get("finished"), f"the run in {args.folder} is not finished: its command with --resume finishes it")
    try:
        upload(folder, args.hub_model_id, record)
    except Exception as error:
        this_command = shlex.join(["python", *sys.orig_argv[1:]])
        sys.exit(
            f"error: --push_to_hub: {one_line(error)} (the model is saved: the same command with --resume tries again, "
            f"and so does `{this_command}`)"
        )


if __name__ == "__main__":
    main()
