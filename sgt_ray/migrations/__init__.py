"""Upgrading what was stored in an earlier format, as it is opened.

| Module | What it opens |
|---|---|
| `outputs`, `undigested` | Manifests, claims and blocks |
| `token_shards` | The token cache |
| `filters` | The ids and cache keys of version 1, which covered where a filter's files lay |
| `checkpoint` | Checkpoints |

sgt-ray 0.1.0 wrote version 1 of outputs, token caches and checkpoints, and later version 2 of
outputs and checkpoints. These modules import the others for their types alone.
"""
