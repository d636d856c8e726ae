import json
import struct
from collections import defaultdict

from benchmark_support import tiny_model
from helpers import run
from wandb.proto.wandb_internal_pb2 import Record

from benchmark.files import read_rows, write_rows
from benchmark.runs import from_history, read_folder

FILE_HEADER = 7
CHUNK_HEADER = 7
BLOCK = 32768


def records(path):
    """An offline run is a LevelDB log: a record is split into chunks, and no chunk crosses a block's end."""
    data = path.read_bytes()
    position = FILE_HEADER
    record = b""
    while position < len(data):
        room = BLOCK - position % BLOCK
        if room < CHUNK_HEADER:
            position += room
            continue
        length, kind = struct.unpack_from("<4xHB", data, position)
        position += CHUNK_HEADER + length
        record += data[position - length : position]
        if kind in (1, 4):  # a whole record, or the last chunk of one
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def by_step(rows):
    merged = defaultdict(dict)
    for row in rows:
        merged[row["step"]] |= {key: value for key, value in row.items() if key.startswith(("train/", "eval/"))}
    return merged


def test_an_offline_run_holds_the_config_the_metrics_and_the_samples(tmp_path):
    tiny_model(tmp_path / "policy")
    tiny_model(tmp_path / "reward", reward=True, pad_token_id=1)
    prompts = tmp_path / "prompts.jsonl"
    write_rows(prompts, [{"prompt": text} for text in ("cat sat", "dog ran far")])
    flags = dict(model_name_or_path=tmp_path / "policy", reward_model_path=tmp_path / "reward", report_to="wandb")
    flags |= dict(dataset_name=prompts, eval_dataset_name=prompts, seed=5, response_length=4, eval_steps=2)
    flags |= dict(per_device_train_batch_size=2, gradient_accumulation_steps=1, total_episodes=6)
    folders = {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")}
    run("ppo", tmp_path / "run", flags, env=folders)

    (log,) = tmp_path.rglob("offline-run-*/run-*.wandb")
    config = {}
    history = []
    for record in records(log):
        config |= values([*record.run.config.update, *record.config.update])
        if record.HasField("history"):
            history.append(values(record.history.item))

    saved = json.loads((tmp_path / "run/args.json").read_text())
    assert (config["seed"], config["batch_size"], config["num_updates"]) == (5, 2, 3)
    assert {key: config.get(key) for key in saved} | {"finished": True} == saved

    metrics = by_step(read_rows(tmp_path / "run/metrics.jsonl"))
    assert list(metrics) == [0, 1, 2, 3]
    assert by_step(history) == metrics
    assert from_history(config, history, "wandb").curves == read_folder(tmp_path / "run")[0].curves

    paths = [value for row in history for key, value in row.items() if key.endswith("samples.path")]
    tables = [json.loads((log.parent / "files" / path).read_text()) for path in paths]
    logged = [dict(zip(table["columns"], row, strict=True)) for table in tables for row in table["data"]]
    samples = read_rows(tmp_path / "run/samples.jsonl")
    assert [sample.pop("step") for sample in samples] == [0, 0, 2, 2, 3, 3]
    assert logged == samples
