"""Enough of a wandb server, on 127.0.0.1, for the real client to log runs to it and to read them back."""

import gzip
import http.server
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

ENTITY = "ada"
PROJECT = "rlhf"


@dataclass
class Logged:
    config: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    history: list = field(default_factory=list)  # lines of JSON
    group: str | None = None
    state: str = "running"


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # by id, oldest first
        self.account_flags = {}
        self.requests = []
        self.elsewhere = []  # requests for any other host, which come here as to a proxy, and are refused
        self.env = {f"WANDB_{name}": str(home) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")}
        self.env |= dict(WANDB_MODE="online", WANDB_BASE_URL=self.url, WANDB_API_KEY="0" * 40, NETRC=f"{home}/netrc")
        self.env |= dict(WANDB_ENTITY=ENTITY, WANDB_PROJECT=PROJECT, WANDB_ERROR_REPORTING="false")
        self.env |= dict(WANDB__DISABLE_STATS="true", WANDB__DISABLE_MACHINE_INFO="true", WANDB_CONSOLE="off")
        self.env |= dict(WANDB__STATS_COREWEAVE_METADATA_BASE_URL=self.url, WANDB_DISABLE_GIT="true")
        for name, value in dict(http_proxy=self.url, https_proxy=self.url, no_proxy="127.0.0.1").items():
            self.env |= {name: value, name.upper(): value}

    def source(self, name):
        return f"wandb:{ENTITY}/{PROJECT}/{name}"

    def node(self, name):
        run = self.runs[name]
        config = json.dumps({key: {"value": value} for key, value in run.config.items()})
        project = dict(id="1", name=PROJECT, entity=dict(id="1", name=ENTITY))
        node = dict(id=name, name=name, displayName=name, projectId=1, project=project, historyLineCount=0)
        return node | dict(config=config, state=run.state, group=run.group)

    def file_url(self, name, path):
        return f"{self.url}/storage/{name}/{quote(path, safe='')}"

    def answer(self, operation, variables):
        """The data for a GraphQL request."""
        name = variables.get("name") or variables.get("run") or variables.get("id")
        if "Viewer" in operation:
            flags = json.dumps(self.account_flags)
            return dict(viewer=dict(id="1", entity=ENTITY, username=ENTITY, flags=flags, teams=dict(edges=[])))
        if operation == "UpsertBucket":
            run = self.runs.setdefault(name, Logged())
            run.config |= {key: entry["value"] for key, entry in json.loads(variables.get("config") or "{}").items()}
            run.group = variables.get("groupName") or run.group
            return dict(upsertBucket=dict(bucket=self.node(name), inserted=True))
        if operation == "CreateRunFiles":
            files = [dict(name=path, uploadUrl=self.file_url(name, path)) for path in variables["files"]]
            return dict(createRunFiles=dict(runID=name, uploadHeaders=[], files=files))
        if operation == "CreateArtifact":  # that of a table, which is said to be here already
            return dict(createArtifact=dict(artifact=dict(id="1", state="COMMITTED", artifactSequence={})))
        if operation == "Runs":
            group = json.loads(variables["filters"]).get("group")
            edges = [dict(node=self.node(name), cursor=name) for name, run in self.runs.items() if run.group == group]
            return dict(project=dict(runCount=len(edges), runs=dict(edges=edges, pageInfo=dict(hasNextPage=False))))
        if operation == "Run":
            return dict(project=dict(run=self.node(name) if name in self.runs else None))
        if operation == "RunFullHistory":
            return dict(project=dict(run=dict(history=self.runs[name].history)))
        if operation == "RunFiles":
            edges = []
            for path, content in self.runs[name].files.items():
                if path.endswith((variables.get("pattern") or "").removeprefix("%")):
                    edges.append(dict(node=dict(name=path, url=self.file_url(name, path), sizeBytes=len(content))))
            files = dict(edges=edges, pageInfo=dict(hasNextPage=False))
            return dict(project=dict(run=dict(fileCount=len(edges), files=files)))
        return dict(project=None)

    def stream(self, name, update):
        self.runs[name].history += update.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        if update.get("complete"):
            self.runs[name].state = "failed" if update.get("exitcode") else "finished"


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content=b"{}", status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers.get("Content-Encoding") == "gzip" else content

    def do_CONNECT(self):
        self.server.elsewhere.append(self.path)
        self.reply(status=403)

    def do_GET(self):
        if not self.path.startswith("/storage/"):
            return self.do_CONNECT()
        _, _, name, path = self.path.split("/")
        self.reply(self.server.runs[name].files[unquote(path)])

    def do_PUT(self):
        _, _, name, path = self.path.split("/")
        self.server.runs[name].files[unquote(path)] = self.body()
        self.reply()

    def do_POST(self):
        if self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], json.loads(self.body()))
            return self.reply()
        if self.path != "/graphql":
            return self.do_CONNECT()
        request = json.loads(self.body())
        operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
        self.server.requests.append(operation)
        self.reply(json.dumps({"data": self.server.answer(operation, request.get("variables") or {})}).encode())


@contextmanager
def serving(home):
    with Server(home) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    assert not server.elsewhere
