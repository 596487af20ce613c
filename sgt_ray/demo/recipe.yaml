# A recipe for `sgt build`. Relative paths start at this file's folder.

output: blocks            # A folder, or an s3:// or hf://datasets/ URL.
cache: cache              # Tokenized shards. A new seed or new weights reuse them.
tokenizer: gpt2           # Or a Hub id, or the path of a tokenizer.json.
seed: 0

block_tokens: 50k         # Small for the demo. The default is 100M.
total_tokens: 200k        # Leave it out to get the most that keeps the shares.
validation_tokens: 10k    # Whole documents, of which train has no copy.

dedup: false              # true drops exact duplicates.
on_bad_row: error         # skip leaves bad rows out, counts them and lists them.

sources:
  japanese:
    path: data/japanese   # A file, folder, glob or URL, or a list of them.
    weight: 1             # Share of tokens, relative to the other weights.
    max_epochs: 4         # This source is small, so it may repeat.
    language: ja
  english:
    path: data/english
    weight: 7
    max_epochs: 2
    filters:              # Off unless given. Every drop is counted.
      min_characters: 200
    language: en
    license: PSF-2.0
  code:
    path: data/code/*.jsonl.gz
    weight: 12            # This source is large, so it is read only as far as needed.
    text_field: text      # The default. Dots reach into objects: meta.title
    language: code
    license: PSF-2.0
