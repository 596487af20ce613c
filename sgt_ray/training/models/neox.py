"""The SGT model as transformers' GPT-NeoX, which computes the same."""

from typing import TYPE_CHECKING, Any

import torch

from sgt_ray.training.models.adapter import TransformersArchitecture
from sgt_ray.training.transformers_library import transformers

if TYPE_CHECKING:
    from sgt_ray.training.models.sgt import Transformer

_LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "qkv": "attention.query_key_value",
    "attention_out": "attention.dense",
    "feed_forward_norm": "post_attention_layernorm",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}


def as_neox(model: "Transformer", context: int) -> Any:
    """Copy the SGT model's weights into a `GPTNeoXForCausalLM` with this context."""
    architecture = model.architecture
    assert model.head
    config = transformers().GPTNeoXConfig(
        vocab_size=architecture.vocab_size,
        num_hidden_layers=architecture.layers,
        hidden_size=architecture.width,
        num_attention_heads=architecture.heads,
        intermediate_size=architecture.feed_forward,
        hidden_act="relu",
        use_parallel_residual=False,
        max_position_embeddings=context,
        rotary_emb_base=architecture.rope_theta,
        rotary_pct=1.0,
        tie_word_embeddings=False,
    )
    weights = {
        "gpt_neox.embed_in.weight": model.embedding.weight[: architecture.vocab_size],
        "gpt_neox.final_layer_norm.weight": model.norm.weight,
        "gpt_neox.final_layer_norm.bias": model.norm.bias,
        "embed_out.weight": model.head.weight[: architecture.vocab_size],
    }
    for number, layer in enumerate(model.layers):
        for ours, theirs in _LAYER_NAMES.items():
            weight, bias = getattr(layer, ours).weight, getattr(layer, ours).bias
            if ours == "qkv":  # Ours has all the queries first. Theirs goes head by head.
                weight = (
                    weight.unflatten(0, (3, architecture.heads, -1)).transpose(0, 1).flatten(0, 2)
                )
            name = f"gpt_neox.layers.{number}.{theirs}"
            weights[f"{name}.weight"] = weight
            weights[f"{name}.bias"] = torch.zeros(len(weight)) if bias is None else bias
    return (
        TransformersArchitecture.of(config)
        .from_weights({n: w.detach() for n, w in weights.items()})
        .inner
    )
