# yaml-language-server: $schema=../schemas/training.json
# The size of GPT-2 small: 124M parameters, not counting the untied head. 10B tokens.
# Fill in the two locations. This config has not been run on a GPU.

data: s3://FILL-IN/sgt-60b
output: s3://FILL-IN/runs/124m
model: {layers: 12, width: 768, heads: 12}
device: gpu
workers: 8

seq_len: 1024
global_batch: 512
micro_batch: auto
steps: 19_000
learning_rate: 6e-4
warmup_steps: 700
