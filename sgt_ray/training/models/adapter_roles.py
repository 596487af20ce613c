"""The role of each parameter of a transformers model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from sgt_ray.training.library import transformers
from sgt_ray.training.models.protocol import Role


def roles_in(model: Any, layers: Iterable[nn.Module]) -> dict[str, Role]:
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    roles = {weight: Role("embedding") for table in tables for weight in table.parameters()}
    products = nn.Linear, transformers().pytorch_utils.Conv1D
    for name, module in (named for layer in layers for named in layer.named_modules()):
        if isinstance(module, products):
            roles[module.weight] = _product(name.rpartition(".")[2], module, model.config)
        elif name.endswith("experts"):  # Each such weight is a stack with a matrix for each expert.
            roles |= {w: Role("matrix") for w in module.parameters(recurse=False) if w.dim() == 3}
    return {name: roles.get(weight, Role("other")) for name, weight in model.named_parameters()}


def _product(name: str, module: Any, config: Any) -> Role:
    """Matrices that are fused side by side are told apart. Those mixed head by head are not."""
    config, dim = config.get_text_config(), 0 if isinstance(module, nn.Linear) else 1
    outputs, inputs = module.weight.shape[dim], module.weight.shape[1 - dim]
    if name == "gate_up_proj":
        return Role("matrix", (outputs // 2,) * 2)
    if name == "c_attn" and outputs == 3 * inputs:
        return Role("matrix", (inputs,) * 3, dim)
    if name == "qkv_proj" and (shared := getattr(config, "num_key_value_heads", None)):
        keys = outputs * shared // (config.num_attention_heads + 2 * shared)
        return Role("matrix", (outputs - 2 * keys, keys, keys))
    return Role("matrix")
