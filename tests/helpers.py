"""Test data, and oracles that share no code with the product."""

import gzip
import io
import json
import pickle
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from sgt_ray.cli import app

EOS, BOS = 256, 257
ROOT = Path(__file__).parent.parent
SGT = [sys.executable, "-m", "sgt_ray"]
LLAMA = {
    "transformers": {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
}
MAIN = {"name": "main", "tokens": 3100}  # 12 steps of the tiny config.
ANNEAL = {"name": "anneal", "tokens": 2100, "weights": {"b": 1}}  # 8 steps.


def byte_tokenizer(extra=0):
    """A byte-level BPE without merges, so that a text's tokens are its UTF-8 bytes."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = iter(range(256, 512))
    vocab = {chr(byte if byte in visible else next(hidden)): byte for byte in range(256)}
    vocab |= {f"unused{i}": 256 + i for i in range(extra)}
    vocab["<|endoftext|>"] = len(vocab)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    return tokenizer_spec(model, {"<|endoftext|>": len(vocab) - 1}, level, level)


def abridged(definition, size=1000):
    """A published BPE with only its first merges, which loads fifty times as fast."""
    spec = json.loads(definition)
    model, special = spec["model"], {token["content"] for token in spec["added_tokens"]}
    kept = [t for t in sorted(model["vocab"], key=model["vocab"].get) if t not in special]
    kept = {*kept[: size - len(special)], *special}
    model["vocab"] = {token: id for id, token in enumerate(sorted(kept, key=model["vocab"].get))}
    pairs = (one.split(" ") if isinstance(one, str) else one for one in model["merges"])
    model["merges"] = [pair for pair in pairs if {*pair, "".join(pair)} <= kept]
    for token in spec["added_tokens"]:
        token["id"] = model["vocab"][token["content"]]
    return json.dumps(spec).encode()


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def succeed(*arguments):
    """Runs a command in this process, to the exit status 0. A refusal raises its `SgtError`."""
    with pytest.raises(SystemExit) as ending:
        app(list(map(str, arguments)))
    assert ending.value.code == 0


def in_process(capsys, *arguments):
    """A command's JSON result, with its `stderr`."""
    succeed(*arguments, "--json")
    printed = capsys.readouterr()
    return json.loads(printed.out) | {"stderr": printed.err}


def with_bos(project):
    """Gives a project's byte tokenizer an `<s>`, and its recipe that as `bos_token`."""
    spec = byte_tokenizer()
    spec["model"]["vocab"]["<s>"] = BOS
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": BOS, "content": "<s>"})
    (project.folder / "bytes.json").write_text(json.dumps(spec))
    project.settings["bos_token"] = "<s>"
    return project


def tokenizer_spec(model, special, pre_tokenizer, decoder=None):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": id, "content": text, "special": True, **flags} for text, id in special.items()]
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": pre_tokenizer,
        "decoder": decoder,
        "model": model,
    }


def texts_of(name, count, longest=120):
    rng = random.Random(name)
    return [
        f"{name} {i} " + "".join(rng.choices("abc 日本\n", k=rng.randrange(longest)))
        for i in range(count)
    ]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(columns, **options):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, **options)
    return content.getvalue()


def by_row(project):
    pairs = zip(index(project.output), project.texts(), strict=True)
    return {row["row"]: text for row, text in pairs}


def kept(project, texts, **filters):
    """What a build with these filters keeps of the texts, and its counts of the others."""
    project.add("a", texts, filters=filters)
    skipped = project.build(overwrite=True).manifest.sources["a"].skipped
    return sorted(project.texts()), skipped


def size_of(texts):
    return sum(len(text.encode()) + 1 for text in texts)


class Project:
    """A folder with a tokenizer, sources and a recipe."""

    def __init__(self, folder):
        self.folder = folder
        self.output = folder / "out"
        self.path = folder / "recipe.yaml"
        self.settings = {
            "output": "out",
            "cache": "cache",
            "tokenizer": "bytes.json",
            "block_tokens": 5000,
            "sources": {},
        }
        (folder / "bytes.json").write_text(json.dumps(byte_tokenizer()))

    def add(self, name, texts, shards=2, **settings):
        if isinstance(texts, int):
            texts = texts_of(name, texts)
        (self.folder / name).mkdir(exist_ok=True)
        step = -(-len(texts) // shards)
        for number, first in enumerate(range(0, len(texts), step)):
            content = gzip.compress(jsonl(texts[first : first + step]), 1, mtime=0)
            (self.folder / name / f"{number:03}.jsonl.gz").write_bytes(content)
        self.settings["sources"][name] = {"path": name, **settings}
        return texts

    def add_file(self, name, content, **settings):
        (self.folder / name).write_bytes(content)
        self.settings["sources"]["only"] = {"path": name, **settings}

    def recipe(self, **settings):
        self.path.write_text(yaml.safe_dump(self.settings | settings, sort_keys=False))
        return self.path

    def build(self, overwrite=False, address=None, **settings):
        from sgt_ray import build

        return build(self.recipe(**settings), overwrite=overwrite, address=address)

    def texts(self, split="train", output="out"):
        return documents(self.folder / output, split)


def stream(output, split="train"):
    return np.concatenate([np.load(path) for path in sorted(Path(output, split).glob("*.npy"))])


def documents(output, split="train"):
    """The byte tokenizer's output as texts. A cut last document is left out."""
    tokens = stream(output, split)
    pieces = np.split(tokens, np.flatnonzero(tokens == EOS) + 1)[:-1]
    return [bytes(piece[:-1].astype(np.uint8)).decode() for piece in pieces]


def index(output, split="train"):
    paths = sorted(Path(output, split).glob("*.parquet"))
    return [
        row | {"block": number}
        for number, path in enumerate(paths)
        for row in pq.read_table(path).to_pylist()
    ]


def contents(output, pattern="*/block_*"):
    found = {str(p.relative_to(output)): p.read_bytes() for p in Path(output).glob(pattern)}
    assert found
    return found


def token_files(files, prefix=""):
    """A repo's blocks without their indexes, which name local files in another way there."""
    return {name.removeprefix(prefix): own for name, own in files.items() if name.endswith(".npy")}


def mtimes(folder, pattern="**/*"):
    return {path: path.stat().st_mtime_ns for path in folder.glob(pattern) if path.is_file()}


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def sgt(*arguments, **options):
    command = [*SGT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def wait_for(condition, process=None, pause=0.005):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, "the process ended first"
        time.sleep(pause)
    return result


def submit(head, *arguments, variables=None):
    """The real `ray job submit`, from the clone. The head's Python has the dependencies."""
    command = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", head.jobs]
    command += ["--working-dir", ".", "--", "env"]
    command += [f"{name}={value}" for name, value in (variables or {}).items()]
    command += [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)


def run_inline(monkeypatch):
    """Runs the steps' jobs in this process, last first, and keeps their names by step."""
    from sgt_ray import storage
    from sgt_ray.pipeline.executor import Executor, nodes

    ran = {"tokenize": [], "scatter": [], "merge": [], "assemble": []}

    def run(self, name, work, rows, actors=False, gpus=0, per_gpu=1):
        work = pickle.loads(pickle.dumps(work))
        for job in reversed([job for row in rows for job in row]):
            ran.setdefault(name, []).append(job.name)
            yield job, pickle.loads(pickle.dumps(storage.retrying(work)(job)))

    monkeypatch.setattr(Executor, "connect", lambda self: setattr(self, "local_memory", 2**30))
    monkeypatch.setattr(Executor, "start_early", lambda self: None)
    monkeypatch.setattr(Executor, "capacity", lambda self: nodes.Capacity(2, 0, False))
    monkeypatch.setattr(Executor, "run", run)
    monkeypatch.setattr(Executor, "count", lambda *arguments, **amounts: None)
    return ran


def start_build(project, address, *options):
    command = [*SGT, "build", project.path, "--address", address, "--json", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs, as a test run may be, hand on that they ignore Ctrl-C.
    return subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    )


def appears(project, pattern, process):
    wait_for(lambda: any(project.folder.glob(pattern)), process)
