"""Frozen writers of released formats: an output, its cache and checkpoints.

It stands for what users have on their disks, so it shares no code with the product, and does not
change when the product does. It knows one recipe, and writes what a release made of it: in
version 1, unless a function's name says otherwise.
"""

import hashlib
import io
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

EOS, VOCAB_SIZE, SEED, BLOCK_TOKENS = 256, 257, 3, 400
TEXTS = {
    "plain": [f"plain {i} " + "日本" * (i % 4) for i in range(40)],
    "filtered": [f"filtered {i}" + " spam" * (i % 9 == 4) for i in range(40)],
}
FUNCTION = b'def keep(text):\n    return "7" not in text\n'
SHARD_ROWS = 20


def write_inputs(project):
    """Gives the project the recipe's sources and settings."""
    (project.folder / "f.py").write_bytes(FUNCTION)
    (project.folder / "words.txt").write_text("spam\n")
    filters = {"function": "f.py:keep", "blocklist": "words.txt"}
    project.add("plain", TEXTS["plain"], shards=2)
    project.add("filtered", TEXTS["filtered"], shards=2, filters=filters)
    project.settings |= {"seed": SEED, "block_tokens": BLOCK_TOKENS}


def write_build(folder, has_total=False):
    """Writes `out` and `cache` beside the inputs. Returns the texts in the output's order.

    With `has_total`, the recipe's `total_tokens` is all that the sources have.
    """
    definition = (folder / "bytes.json").read_bytes()
    tokenizer, recipe = f"{_sha256(definition)}-{EOS}", _recipe(folder)
    shards = {name: [_shard(folder, name, number) for number in (0, 1)] for name in TEXTS}
    every_shard = [shard for some in shards.values() for shard in some]
    for shard in every_shard:
        _write_token_shard(folder / "cache/tokens", tokenizer, shard)
    if has_total:
        recipe["total_tokens"] = sum(len(d.tokens) for s in every_shard for d in s.documents)

    recipe_keys = "seed", "block_tokens", "total_tokens", "validation_tokens", "dedup"
    source_keys = "path", "weight", "max_epochs", "text_field", "format", "encoding", "filters"
    sources = [[name, [s[key] for key in source_keys]] for name, s in recipe["sources"].items()]
    recipe_id = _digest([tokenizer, [recipe[key] for key in recipe_keys], sources])
    files = [[[s.name, s.version, s.filters] for s in some] for some in shards.values()]
    ids = {"format_version": 1, "recipe_id": recipe_id, "build_id": _digest([recipe_id, files])}

    output, documents = folder / "out", _mixed(shards)
    receipts = folder / "cache/builds" / _digest(str(output)) / ids["build_id"]
    blocks = list(_write_blocks(output, receipts, documents))
    tokens = sum(block["tokens"] for block in blocks)
    split = {"tokens": tokens, "documents": len(documents), "last_document_cut": False}
    manifest = ids | {
        "recipe": recipe,
        "tokenizer": {
            "name": recipe["tokenizer"],
            "sha256": _sha256(definition),
            "vocab_size": VOCAB_SIZE,
        },
        "dtype": "uint16",
        "eos_id": EOS,
        "block_tokens": BLOCK_TOKENS,
        "splits": {"train": split | {"blocks": blocks}},
        "files": {"tokenizer.json": _sha256(definition)},
        "sources": {name: _counts(some, tokens) for name, some in shards.items()},
        "inputs": [
            {
                "source": shard.source,
                "shard": shard.name,
                "size": shard.size,
                "version": shard.version,
                "rows": SHARD_ROWS,
            }
            for shard in every_shard
        ],
        "commits": {},
    }
    names = [block["name"][:-3] + suffix for block in blocks for suffix in ("npy", "parquet")]
    names += ["tokenizer.json", "manifest.json", "dropped.jsonl", "report.html"]
    _write(output / ".sgt-build.json", _compact(ids | {"files": names}))
    _write(output / "tokenizer.json", definition)
    _write(output / "dropped.jsonl", _dropped(shards["filtered"]))
    _write(output / "manifest.json", json.dumps(manifest, indent=1).encode() + b"\n")
    return [document.text for document in documents]


def _recipe(folder):
    filters = {
        "min_characters": 0,
        "max_characters": None,
        "min_sentence_share": 0.0,
        "blocklist": f"{folder}/words.txt",
        "function": f"{folder}/f.py:keep",
    }
    return {
        "output": f"{folder}/out",
        "cache": f"{folder}/cache",
        "tokenizer": f"{folder}/bytes.json",
        "eos_token": None,
        "seed": SEED,
        "block_tokens": BLOCK_TOKENS,
        "total_tokens": None,
        "validation_tokens": 0,
        "dedup": False,
        "on_bad_row": "error",
        "max_line_bytes": 256_000_000,
        "scratch_limit": 64_000_000_000,
        "sources": {
            name: {
                "path": [f"{folder}/{name}"],
                "weight": None,
                "max_epochs": 1.0,
                "text_field": "text",
                "format": None,
                "encoding": "utf-8",
                "filters": filters if name == "filtered" else None,
                "language": None,
                "license": None,
                "redistribute": True,
            }
            for name in TEXTS
        },
    }


def _shard(folder, source, number):
    path = folder / source / f"{number:03}.jsonl.gz"
    content = path.read_bytes()
    edges = xxhash.xxh3_64_hexdigest(content[:4096] + content[-4096:])
    shard = SimpleNamespace(source=source, name=str(path), size=len(content), filters="")
    shard.version, shard.documents, shard.dropped = f"{_stamp(path)}-{edges}", [], []
    if source == "filtered":
        filters = {"function": f"{folder}/f.py:keep"}, ("spam", "ｓｐａｍ"), FUNCTION
        shard.filters = xxhash.xxh3_128_hexdigest(repr(filters).encode())
    for row, text in enumerate(TEXTS[source][number * SHARD_ROWS :][:SHARD_ROWS], 1):
        if shard.filters and ("spam" in text or "7" in text):
            shard.dropped.append([row, "blocklist" if "spam" in text else "function", text])
        else:
            tokens = np.array([*text.encode(), EOS], "<u2")
            shard.documents.append(SimpleNamespace(shard=shard, row=row, text=text, tokens=tokens))
    return shard


def _write_token_shard(folder, tokenizer, shard):
    where, reading = [shard.name, shard.version, 0, 1], ["jsonl", "text", "utf-8", shard.filters, 0]
    key, documents = _digest([1, tokenizer, where, reading]), shard.documents
    content = b"".join(document.tokens.tobytes() for document in documents)
    notes = {
        "key": key,
        "segments": [[len(documents), len(content) // 2, xxhash.xxh3_64_intdigest(content)]],
        "rows": SHARD_ROWS,
        "characters": sum(len(document.text) for document in documents),
        "skipped": Counter(reason for _, reason, _ in shard.dropped),
        "bad_rows": [],
        "examples": shard.dropped,
        "unterminated": False,
    }
    index = io.BytesIO()
    np.savez(
        index,
        np.array([len(document.tokens) for document in documents], "<u4"),
        np.array([document.row for document in documents], "<u4"),
        np.array([xxhash.xxh3_64_intdigest(d.tokens[:-1].tobytes()) for d in documents], "<u8"),
        np.array(json.dumps(notes).encode()),
    )
    _write(folder / f"{key}.tokens", content)
    _write(folder / f"{key}.index", index.getvalue())


def _mixed(shards):
    """Each source is shuffled, and all are merged by how far through its source a document is."""
    placed = []
    for name, some in shards.items():
        documents = [document for shard in some for document in shard.documents]
        entropy = np.random.SeedSequence((0, xxhash.xxh3_64_intdigest(name.encode()), SEED))
        keys = np.random.PCG64(entropy).random_raw(len(documents)).tolist()
        before, size = 0, sum(len(document.tokens) for document in documents)
        for number in sorted(range(len(documents)), key=keys.__getitem__):
            length = len(documents[number].tokens)
            placed.append(((before + length / 2) / size, documents[number]))
            before += length
    return [document for _, document in sorted(placed, key=lambda pair: pair[0])]


def _write_blocks(output, receipts, documents):
    stream = np.concatenate([document.tokens for document in documents])
    starts = np.cumsum([0, *(len(document.tokens) for document in documents[:-1])])
    for number, first in enumerate(range(0, len(stream), BLOCK_TOKENS)):
        names = [f"train/block_{number:05}.{suffix}" for suffix in ("npy", "parquet")]
        tokens, content = stream[first : first + BLOCK_TOKENS], io.BytesIO()
        np.save(content, tokens)
        inside = np.flatnonzero(starts // BLOCK_TOKENS == number)
        index = _index(starts[inside] - first, [documents[i] for i in inside])
        _write(output / names[0], content.getvalue())
        _write(output / names[1], index)
        block = {
            "name": names[0],
            "tokens": len(tokens),
            "documents": len(inside),
            "sha256": _sha256(content.getvalue()),
            "index_sha256": _sha256(index),
        }
        stamps = {name: _stamp(output / name) for name in names}
        _write(receipts / f"{names[0]}.json", _compact({"block": block, "stamps": stamps}))
        yield block


def _index(offsets, documents):
    order = list(TEXTS)
    shards = sorted({(order.index(d.shard.source), d.shard.name) for d in documents})

    def coded(values, dictionary):
        dictionary = list(dict.fromkeys(dictionary))
        codes = pa.array([dictionary.index(value) for value in values], pa.int32())
        return pa.DictionaryArray.from_arrays(codes, dictionary)

    columns = {
        "offset": pa.array(offsets, pa.int64()),
        "length": pa.array([len(document.tokens) for document in documents], pa.int64()),
        "source": coded([d.shard.source for d in documents], [order[i] for i, _ in shards]),
        "shard": coded([d.shard.name for d in documents], [name for _, name in shards]),
        "row": pa.array([document.row for document in documents], pa.int64()),
        "epoch": pa.array([0] * len(documents), pa.int32()),
    }
    content = io.BytesIO()
    options = {"compression": "zstd", "use_dictionary": ["source", "shard"], "store_schema": False}
    pq.write_table(pa.table(columns), content, **options)
    return content.getvalue()


def _counts(shards, all_tokens):
    documents = [document for shard in shards for document in shard.documents]
    lengths = [len(document.tokens) for document in documents]
    amount = {"documents": len(documents), "tokens": sum(lengths)}
    return {
        "shards": len(shards),
        "shards_read": len(shards),
        "read": amount,
        "characters": sum(len(document.text) for document in documents),
        "skipped": Counter(reason for shard in shards for _, reason, _ in shard.dropped),
        "available": amount,
        "used": amount,
        "validation": {"documents": 0, "tokens": 0},
        "target_share": sum(lengths) / all_tokens,
        "epochs": 1.0,
        "longest_document": max(lengths),
    }


def _dropped(shards):
    lines, shown = [], Counter()
    for shard in shards:
        for row, reason, text in shard.dropped:
            shown[reason] += 1
            if shown[reason] <= 3:
                origin = {"source": shard.source, "shard": shard.name, "row": row}
                lines.append(json.dumps(origin | {"reason": reason, "text": text}) + "\n")
    return "".join(lines).encode()


def train_settings(folder):
    return {
        "data": f"{folder}/out",
        "output": f"{folder}/run",
        "model": {"layers": 1, "width": 8, "heads": 2},
        "seq_len": 8,
        "global_batch": 2,
        "steps": 4,
        "checkpoint_every": 1,
    }


def write_checkpoint(folder, step, for_s3=False):
    """A checkpoint in `run`, of training on `out`. Returns its weights, which are random."""
    layer = {
        **{
            f"{n}_norm.{p}": (8,) for n in ("attention", "feed_forward") for p in ("weight", "bias")
        },
        "qkv.weight": (24, 8),
        "attention_out.weight": (8, 8),
        "attention_out.bias": (8,),
        "up.weight": (32, 8),
        "down.weight": (8, 32),
    }
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embedding.weight": (320, 8), "head.weight": (320, 8)}
    shapes |= {"norm.weight": (8,), "norm.bias": (8,)}
    weights, moments = _random_tensors(shapes, step)
    files = {
        "model.safetensors": _safetensors(weights),
        "optimizer.safetensors": _safetensors(moments),
        "tokenizer.json": (folder / "out/tokenizer.json").read_bytes(),
    }
    sizes = {"layers": 1, "width": 8, "heads": 2, "feed_forward": 32, "rope_theta": 1e6}
    state = {
        "format_version": 1,
        "step": step,
        "shape": {"vocab_size": VOCAB_SIZE, **sizes, "causal": True},
        "config": _TRAIN_DEFAULTS
        | train_settings(folder)
        | {"model": sizes | {"feed_forward": None}},
        "data_fingerprint": _data_fingerprint(folder),
        "tokenizer": {"name": f"{folder}/bytes.json", "eos_id": EOS, "vocab_size": VOCAB_SIZE},
        "metrics": {"step": float(step), "loss": 5.5, "gradient_norm": 1.5},
        "checksums": {name: _sha256(content) for name, content in files.items()} if for_s3 else {},
    }
    for name, content in (files | {"state.json": json.dumps(state, indent=1).encode()}).items():
        _write(folder / f"run/checkpoints/step_{step:08}" / name, content)
    return weights


LLAMA = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}


def write_checkpoint_version_2(folder, step):
    """The same for `LLAMA`, as two workers wrote it under FSDP."""
    layer = {f"self_attn.{name}_proj": (8, 8) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (16, 8), "mlp.up_proj": (16, 8), "mlp.down_proj": (8, 16)}
    layer |= {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embed_tokens": (VOCAB_SIZE, 8), "norm": (8,)}
    shapes = {f"inner.model.{name}.weight": shape for name, shape in shapes.items()}
    weights, moments = _random_tensors(shapes, step)
    files = {"tokenizer.json": (folder / "out/tokenizer.json").read_bytes()}
    for kind, tensors in {"model": weights, "optimizer": moments}.items():
        halves = {k: np.array_split(one, 2) if one.ndim else [one] for k, one in tensors.items()}
        for rank in (0, 1):
            own = {name: parts[rank] for name, parts in halves.items() if rank < len(parts)}
            files[f"{kind}-0000{rank + 1}-of-00002.safetensors"] = _safetensors(own)
    made = LLAMA | {"vocab_size": VOCAB_SIZE, "bos_token_id": EOS, "eos_token_id": EOS}
    config = _TRAIN_DEFAULTS | train_settings(folder) | {"model": {"transformers": LLAMA}}
    config |= {"branch_from": None, "schedule": "cosine", "decay_from": None, "parallel": "fsdp"}
    config["sft"] = config["sft"] | {"chat_template": None}
    schedule = {"kind": "cosine", "peak": 0.0003, "final_share": 0.1, "warmup_steps": 0}
    state = {
        "format_version": 2,
        "step": step,
        "shape": {"vocab_size": VOCAB_SIZE, "config": made, "causal": True},
        "config": config,
        "data_fingerprint": _data_fingerprint(folder),
        "stage_fingerprints": [_data_fingerprint(folder)],
        "gains": [],
        "held_out": None,
        "longest_seq_len": 0,
        "schedule": schedule | {"steps": config["steps"], "decay_from": None},
        "provenance": {"base_model": None, "runs": []},
        "tokenizer": {"name": f"{folder}/bytes.json", "eos_id": EOS, "vocab_size": VOCAB_SIZE},
        "metrics": {"step": float(step), "loss": 5.5, "gradient_norm": 1.5},
        "shards": 2,
        "checksums": {name: _sha256(content) for name, content in files.items()},
    }
    state["state_checksum"] = _sha256(json.dumps(state, sort_keys=True).encode())
    for name, content in (files | {"state.json": json.dumps(state, indent=1).encode()}).items():
        _write(folder / f"run/checkpoints/step_{step:08}" / name, content)
    return weights


def _random_tensors(shapes, step):
    random = np.random.default_rng(step)
    weights = {name: random.normal(0, 0.1, shape).astype("<f4") for name, shape in shapes.items()}
    moments = {}
    for name, weight in weights.items():
        moments[f"{name}.step"] = np.array(step, "<f4")
        moments |= {f"{name}.exp_avg": weight / 10, f"{name}.exp_avg_sq": weight**2}
    return weights, moments


def _data_fingerprint(folder):
    blocks = [_sha256(path.read_bytes()) for path in sorted(folder.glob("out/train/*.npy"))]
    return xxhash.xxh3_128_hexdigest("".join(blocks).encode())


_TRAIN_DEFAULTS = {
    "objective": "clm",
    "validation_data": None,
    "init_from": None,
    "tokenizer": None,
    "mlm": {
        "mask_prob": 0.15,
        "vocab_size": None,
        "mask_id": None,
        "special_ids": [],
        "pad_id": None,
    },
    "sft": {
        "template": None,
        "prompt_field": None,
        "answer_field": None,
        "prompt_max_len": None,
        "answer_max_len": None,
        "encoding": "utf-8",
    },
    "micro_batch": 8,
    "seed": 0,
    "learning_rate": 0.0003,
    "final_learning_rate_share": 0.1,
    "warmup_steps": None,
    "weight_decay": 0.1,
    "clip": 1.0,
    "log_every": 10,
    "validate_every": 500,
    "validation_tokens": 10_000_000,
    "keep_checkpoints": 3,
    "device": "auto",
    "workers": None,
    "compile": True,
    "activation_checkpointing": False,
    "peak_tflops": None,
    "max_restarts": 3,
}


def _safetensors(tensors):
    header, data = {}, b""
    for name, tensor in sorted(tensors.items()):
        span = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": span}
        data += tensor.tobytes()
    text = _compact(header)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _stamp(path):
    return f"{path.stat().st_size}-{path.stat().st_mtime_ns}"


def _compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def _digest(value):
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def keep_only_released_fields(path):
    """Turns a token shard's index into one as the releases wrote it."""
    with np.load(path) as index:
        *arrays, text = (index[f"arr_{number}"] for number in range(4))
    notes = {key: value for key, value in json.loads(text.item()).items() if key != "user_files"}
    with path.open("wb") as stream:
        np.savez(stream, *arrays, np.array(json.dumps(notes).encode()))
