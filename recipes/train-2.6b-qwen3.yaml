# yaml-language-server: $schema=../schemas/training.json
# The recommended large model: 2.636B parameters at a vocabulary of 50,257, in Qwen3's architecture.
# That is Llama's with a norm on the queries and keys, which guards against spikes in the loss.
# transformers, vLLM and llama.cpp run its export. It needs the transformers extra.
# Fill in the two locations. This config has not been run on a GPU.

data: s3://FILL-IN/sgt-60b
output: s3://FILL-IN/runs/2.6b-qwen3
model:
  transformers:
    model_type: qwen3
    num_hidden_layers: 30
    hidden_size: 2560
    num_attention_heads: 20
    num_key_value_heads: 20
    head_dim: 128
    intermediate_size: 6912
    rope_theta: 1e6
device: gpu
workers: 8
parallel: fsdp  # Weights, gradients and AdamW's moments take 42 GB, and each worker holds an eighth.

seq_len: 2048
global_batch: 512
micro_batch: auto
learning_rate: 3e-4
schedule: wsd
decay_from: anneal
warmup_steps: 2000

validate_every: 1000
checkpoint_every: 1000
