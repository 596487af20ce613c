"""datatrove on the full recipe: language, quality, masking, exams, MinHash, tokens and a shuffle.

usage: their_recipe.py CORPUS WORK LANGUAGE_MODEL EXAM...

It prints its token count. datatrove has Gopher's rules alone, so `en` and `ja` get those, each with
its own word splitter, and `code` gets none. Their limits on words suit English, so for `ja` only
those on repeats apply. It masks e-mail and IP addresses, and no phone numbers.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter, LanguageFilter
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import create_hash_func
from datatrove.utils.text import ngrams, simplify_text
from datatrove.utils.word_tokenizers import load_word_tokenizer
from peers import gpt2_file

CORES = os.cpu_count() or 1


def index_exams(exams: list[str], language: str, folder: Path) -> None:
    """As its own indexer would, which takes only lighteval's tasks."""
    config, words = NGramsDecontConfig(), load_word_tokenizer(language)
    hashed = create_hash_func(config.hash_config)
    rows = [row for exam in exams for row in Path(exam).read_bytes().splitlines()]
    questions = [json.loads(row)["question"] for row in rows]
    split = (words.word_tokenize(simplify_text(one, config.norm_config)) for one in questions)
    hashes = {hashed(" ".join(gram)) for some in split for gram in ngrams(some, config.n_grams)}
    folder.mkdir(parents=True)
    np.array(list(hashes), config.hash_config.np_descr).tofile(folder / "exams.index.hashes")


def prepare(folder: Path, work: Path, language_model: str, exams: list[str]) -> None:
    language = "ja" if folder.name == "ja" else "en"
    index_exams(exams, language, own := work / folder.name / "exams")
    detect = LanguageFilter([language], language_threshold=0.2)  # Its 0.65 drops nearly all code.
    detect.model.MODEL_URL = language_model
    quality: list[Any] = (
        [] if folder.name == "code" else [GopherRepetitionFilter(language=language)]
    )
    # By default it takes each punctuation mark for a word, and so drops most of these manuals.
    quality += [GopherQualityFilter(max_non_alpha_words_ratio=None)] if folder.name == "en" else []
    clean = [PIIFormatter(), detect, *quality, NGramsDecontFilter(str(own), language=language)]
    text, one, two, three = (str(own.with_name(name)) for name in ("text", "1", "2", "3"))
    signing = minhash.MinhashDedupSignature(one, language=language)
    tokenize = DocumentTokenizer(
        f"{work}/tokenized",
        save_filename=folder.name,
        tokenizer_name_or_path=gpt2_file("tokenizer.json"),
        eos_token="<|endoftext|>",
        shuffle_documents=False,
        batch_size=1000,
    )
    stages = [
        ([JsonlReader(str(folder)), *clean, JsonlWriter(text, compression=None), signing], CORES),
        ([minhash.MinhashDedupBuckets(one, two)], signing.config.num_buckets),
        ([minhash.MinhashDedupCluster(two, three)], 1),
        ([JsonlReader(text), minhash.MinhashDedupFilter(three), tokenize], CORES),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{work}/logs/{folder.name}/{number}"
        LocalPipelineExecutor(steps, tasks=tasks, workers=CORES, logging_dir=logs).run()


if __name__ == "__main__":
    corpus, work = map(Path, sys.argv[1:3])
    for folder in sorted(corpus.iterdir()):
        prepare(folder, work, sys.argv[3], sys.argv[4:])
    merge = DocumentTokenizerMerger(
        f"{work}/tokenized", f"{work}/merged", "block", max_tokens_per_file=100_000_000, seed=0
    )
    LocalPipelineExecutor([merge], logging_dir=f"{work}/logs/merge").run()
    print(sum(file.stat().st_size for file in (work / "merged").glob("*.ds")) // 2)
