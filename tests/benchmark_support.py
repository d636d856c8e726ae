"""Made-up data, tiny models and a loopback server for the benchmark's tests."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import tyro
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel, PreTrainedTokenizerFast

from benchmark import evaluate
from benchmark.files import read_rows, write_rows

ROOT = Path(__file__).resolve().parents[1]
WORDS = ["<eos>", "<unk>", "cat", "dog", "sat", "ran", "far", "home"]
ALWAYS_CAT = [0, 0, 1, 0, 0, 0, 0, 0]


def word_tokenizer(words=WORDS):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")


def tiny_model(path, seed=0, reward=False, probabilities=None, words=WORDS, **config):
    """A GPT-2, whose absolute positions expose padding faults. With `probabilities` it draws every token from them."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": len(words), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 256, "num_labels": 1}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = GPT2Config(**sizes | ids | config, initializer_range=0.5, tie_word_embeddings=False)
    model = (GPT2ForSequenceClassification if reward else GPT2LMHeadModel)(config).eval()
    if probabilities:
        with torch.no_grad():
            model.transformer.ln_f.weight.zero_()
            model.transformer.ln_f.bias.copy_(torch.eye(16)[0])
            model.lm_head.weight[:, 0] = torch.tensor(probabilities).clamp(min=1e-30).log()
    model.save_pretrained(path)
    word_tokenizer(words).save_pretrained(path)
    return model


def run_evaluation(folder, *flags, rows=({"prompt": "dog ran", "completion": " cat sat"},), name="sft"):
    write_rows(folder / "rows.jsonl", rows)
    paths = ["--sft_model_path", folder / "sft", "--dataset_name", folder / "rows.jsonl", "--output_dir", folder / "e"]
    words = [str(word) for word in [*paths, "--response_length", 4, *flags]]
    evaluate.main(tyro.cli(evaluate.Args, args=words))
    return read_rows(folder / "e" / name / "evaluation.json")[0]


def made_up_data(task, folder):
    """A few rows in the public layout of TL;DR or HH."""
    for split, numbers in {"train": range(8), "validation": range(8, 12)}.items():
        if task == "hh":
            turns = [f"\n\nHuman: What follows {n}?\n\nAssistant:" for n in numbers]
            rows = [{"chosen": f"{turn} The next number.", "rejected": f"{turn} No idea."} for turn in turns]
            write_rows(folder / f"{split}.jsonl", rows)
        else:
            posts = [{"subreddit": "cats", "title": f"Day {n}", "post": f"My cat slept {n} hours."} for n in numbers]
            summaries = [{"text": " My cat sleeps."}, {"text": " Dogs."}]
            write_rows(folder / f"posts/{split}.jsonl", [{**post, "summary": "A sleepy cat."} for post in posts])
            comparisons = [{"info": post, "summaries": summaries, "choice": 0} for post in posts]
            write_rows(folder / f"comparisons/{split}.jsonl", comparisons)
    return folder


@contextlib.contextmanager
def serve(answer):
    """Yields the URL of a server that replies to each JSON POST with `answer(body)`: a status, and a JSON value or
    raw bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status, reply = answer(json.loads(body))
            data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
