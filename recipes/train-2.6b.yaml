# yaml-language-server: $schema=../schemas/training.json
# The SGT model: 2.617B parameters, for one 80 GB card a worker. One epoch, at 1,048,576 tokens a
# step. Fill in the two locations. This config has not been run on a GPU.

data: s3://FILL-IN/sgt-60b
output: s3://FILL-IN/runs/2.6b
model: {layers: 30, width: 2560, heads: 20, feed_forward: 10240, rope_theta: 1e6}
device: gpu
workers: 8

seq_len: 2048
global_batch: 512
micro_batch: auto  # Weights, gradients and moments take 47 GB, and the sequences what is left.
learning_rate: 3e-4
warmup_steps: 2000
weight_decay: 0.1
clip: 1.0

validate_every: 1000
checkpoint_every: 1000
