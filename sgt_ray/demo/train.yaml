# A config for `sgt train`: a tiny GPT that learns something in a minute on a CPU.

data: blocks              # The output of recipe.yaml.
output: run               # Checkpoints and TensorBoard logs. Run the command again to resume.
model: {layers: 2, width: 64, heads: 2}

seq_len: 64
global_batch: 8           # Sequences in a step, over all workers.
micro_batch: 2            # Sequences that a worker holds at a time.
steps: 150                # Leave it out for one epoch.
learning_rate: 5e-3

log_every: 25
validate_every: 75
checkpoint_every: 75
