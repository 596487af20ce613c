"""Costs that a command pays once, and that thousands of tests in one process would pay each."""

import os
import runpy
import shutil
from contextlib import nullcontext
from functools import cache, cached_property, lru_cache
from pathlib import Path

import botocore.session
import moto.backends

from sgt_ray.pipeline.plan import corpus
from sgt_ray.storage import local
from sgt_ray.tokenizer import encode, load

_MEMORY = "/dev/shm"
_LARGE = 100_000  # Published tokenizers. Tests change what the libraries do with the tiny ones.


def take():
    startup = Path(__file__).with_name("startup")
    runpy.run_path(str(startup / "sitecustomize.py"))
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*others, str(startup)]))
    if os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > 8 << 30:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", _MEMORY)
    corpus.release_memory = lambda: None  # It would go through this process's whole heap.
    local._syncing = nullcontext  # No test cuts the power. Real workers still sync.
    _share_the_descriptions_of_aws()
    _share_published_tokenizers()


def _share_the_descriptions_of_aws():
    botocore.session.create_loader = cache(botocore.session.create_loader)
    modules = list(moto.backends.list_of_moto_modules())
    moto.backends.list_of_moto_modules = lambda: modules


def _share_published_tokenizers():
    compiled, make_fast, fast = load.compiled_from, encode.Encoder._fast.func, {}
    shared = lru_cache(8)(compiled)

    def compiled_from(definition):
        return (shared if len(definition) > _LARGE else compiled)(definition)

    def shared_fast(encoder):
        tokenizer = encoder.tokenizer
        key = tokenizer.definition, tokenizer.eos_id, tokenizer.document_bos_id
        if len(tokenizer.definition) <= _LARGE:
            return make_fast(encoder)
        if key not in fast:
            fast[key] = make_fast(encoder)
        return fast[key]

    load.compiled_from = encode.compiled_from = compiled_from
    encode.Encoder._fast = cached_property(shared_fast)
    encode.Encoder._fast.__set_name__(encode.Encoder, "_fast")
