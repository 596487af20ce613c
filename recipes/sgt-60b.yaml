# 60B tokens in 600 blocks: 55% Japanese, 34% English, 11% code. Weights are billions of tokens.
#
# YOU MUST FILL IN every location that reads FILL-IN:
#   - output and cache, which every node must reach;
#   - your mirror of llm-jp-corpus-v4, which is in Git LFS at
#     gitlab.llm-jp.nii.ac.jp/datasets/llm-jp-corpus-v4. A clone on a shared mount works too.
#
# NONE of the locations below has been tried. Run `sgt plan` first: it lists and samples each one.

output: s3://FILL-IN/sgt-60b
cache: s3://FILL-IN/sgt-cache
tokenizer: gpt2
block_tokens: 100M
total_tokens: 60B
validation_tokens: 10M

sources:
  fineweb_edu:
    path: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT  # sample/10BT is below the quota.
    weight: 15.3
    language: en
    license: ODC-BY
  arxiv:
    path: hf://datasets/togethercomputer/RedPajama-Data-1T/urls/arxiv.txt  # 100 URLs of JSONL.
    weight: 1.0
    language: en
    license: per paper
    redistribute: false
  fineweb_edu_ja:
    # The repo's other folders repeat these rows.
    path: hf://datasets/hotchpotch/fineweb-2-edu-japanese/data/train-*.parquet
    weight: 25.8
    language: ja
    license: ODC-BY

  # Should validation leave one of the next three just short of its quota, a few documents repeat.
  en_wiki:
    path: hf://datasets/FILL-IN/llm-jp-corpus-v4/en/en_wiki
    weight: 4.1
    max_epochs: 1.1
    language: en
    license: CC-BY-SA-3.0
  ja_wiki:
    path: hf://datasets/FILL-IN/llm-jp-corpus-v4/ja/ja_wiki
    weight: 2.3
    max_epochs: 1.1
    language: ja
    license: CC-BY-SA-3.0
  ja_kaken:
    path: hf://datasets/FILL-IN/llm-jp-corpus-v4/ja/ja_kaken
    weight: 2.2
    max_epochs: 1.1
    language: ja
    license: CC-BY-4.0

  # These two are over 15 times their quotas, and are read only as far as needed.
  ja_patent:
    path: hf://datasets/FILL-IN/llm-jp-corpus-v4/ja/ja_patent
    weight: 2.9
    language: ja
    license: CC-BY-4.0
  code:
    path: hf://datasets/FILL-IN/llm-jp-corpus-v4/code/code_olmo-starcoder
    weight: 6.4
    language: code
    license: ODC-BY
