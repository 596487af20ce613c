"""A model's sizes and weights, as llama.cpp reads them from a GGUF file."""

from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from sgt_ray.errors import SgtError
from sgt_ray.training.export.llama_cpp import ARCHITECTURES, head_size

_Q8_BLOCK = 32


def add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any], context: int) -> None:
    """`config` is the content of the model's config.json."""
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(context)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    rope = config["rope_parameters"]
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings")
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(
            rope["factor"] or config["max_position_embeddings"] / original
        )
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(original)


def add_weights(writer: gguf.GGUFWriter, model: Any, dtype: str) -> list[str]:
    """Matrices take the `dtype`, and vectors stay in f32. Gives what to tell the user."""
    kinds, in_f16 = gguf.GGMLQuantizationType, 0
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, weight in _named_weights(model):
        kind = kinds[dtype.upper()] if weight.dim() > 1 else kinds.F32
        if kind == kinds.Q8_0 and weight.shape[-1] % _Q8_BLOCK:
            kind, in_f16 = kinds.F16, in_f16 + 1
        if kind == kinds.F16 and (largest := weight.abs().max()) > np.finfo(np.float16).max:
            raise SgtError(f"{name} holds {largest:.3g}, which is too large for f16. Choose bf16.")
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    note = f"{in_f16:,} matrices are in f16, since q8_0 needs rows of a multiple of {_Q8_BLOCK}."
    return [note] if in_f16 else []


def _named_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """A tied head is not among them: llama.cpp then takes the embeddings."""
    config = model.config.to_dict()
    architecture, size = ARCHITECTURES[config["model_type"]], head_size(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], len(model.model.layers))
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # RoPE turns a head's two halves together in transformers, and neighbours there.
            weight = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), weight
    if (rope := config["rope_parameters"])["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", plain / model.model.rotary_emb.inv_freq
