"""The SGT Transformer: pre-LayerNorm, RoPE and a ReLU feed-forward."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sgt_ray.training.batch import Batch
from sgt_ray.training.models.neox import as_neox
from sgt_ray.training.models.protocol import Head, Hidden, LanguageModel, Role, Shape

_VOCAB_MULTIPLE = 64


@dataclass(frozen=True)
class SgtShape(Shape):
    """These are the SGT model's sizes. One that is not `causal` has its head tied."""

    kind = "sgt"
    may_have_spare_ids = False

    vocab_size: int
    layers: int
    width: int
    heads: int
    feed_forward: int
    rope_theta: float = 1e6
    causal: bool = True

    def flops_per_token(self, seq_len: int) -> int:
        layer = 4 * self.width**2 + 2 * self.width * self.feed_forward
        weights = self.layers * layer + self.width * self.vocab_size
        return 6 * weights + 12 * self.layers * self.width * seq_len

    def initialised(self) -> "Transformer":
        return Transformer(self)

    def from_weights(self, weights: dict[str, Tensor]) -> "Transformer":
        with torch.device("meta"):
            model = Transformer(self)
        model.load_state_dict(weights, assign=True)
        return model


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).type_as(x)


class Layer(nn.Module):
    """A layer adds attention, and then a feed-forward, to the hidden states."""

    def __init__(self, shape: SgtShape) -> None:
        super().__init__()
        self.heads, self.causal = shape.heads, shape.causal
        self.attention_norm = nn.LayerNorm(shape.width)
        self.qkv = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.attention_out = nn.Linear(shape.width, shape.width)
        self.feed_forward_norm = nn.LayerNorm(shape.width)
        self.up = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.down = nn.Linear(shape.feed_forward, shape.width, bias=False)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        visible: Tensor | None,
        past: list[Tensor] | None = None,
    ) -> Tensor:
        """`past` gains the keys and values. Once it has any, `x` must be a single token."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        q, k, is_causal = _rotate(q, cos, sin), _rotate(k, cos, sin), self.causal and not past
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        if past is not None:
            past[:] = k, v
        attended = F.scaled_dot_product_attention(q, k, v, visible, is_causal=is_causal)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.feed_forward_norm(x))))


class Transformer(LanguageModel):
    """This is the SGT model. Its vocabulary is padded for the GPU's sake."""

    shape: SgtShape
    layers: nn.ModuleList

    def __init__(self, shape: SgtShape, vocab_multiple: int = _VOCAB_MULTIPLE) -> None:
        super().__init__()
        self.shape, self._recomputes = shape, False
        padded = -(-shape.vocab_size // vocab_multiple) * vocab_multiple
        self.embedding = nn.Embedding(padded, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, padded, bias=False) if shape.causal else None
        for name, parameter in self.named_parameters():
            if name.endswith(("attention_out.weight", "down.weight")):
                nn.init.normal_(parameter, std=0.02 / (2 * shape.layers) ** 0.5)
            elif parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def hidden(self, batch: Batch) -> Hidden:
        inputs, _, positions, segments = batch
        if positions is None:
            positions = torch.arange(inputs.shape[1], device=inputs.device)[None]
        visible = (
            None if segments is None else segments[:, None, :, None] == segments[:, None, None]
        )
        context = *self._angles(positions), visible
        x = self.embedding(inputs)
        for layer in self.layers:
            if self._recomputes and torch.is_grad_enabled():
                x = checkpoint(layer, x, *context, use_reentrant=False)
            else:
                x = layer(x, *context)
        return Hidden(self.norm(x))

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines, in fp32, for every head alike."""
        half = self.shape.width // self.shape.heads // 2
        speeds = self.shape.rope_theta ** (-torch.arange(half, device=positions.device) / half)
        angles = positions[:, None, :, None] * speeds
        return angles.cos(), angles.sin()

    def output_head(self) -> Head:
        weight, size = (self.head or self.embedding).weight, self.shape.vocab_size
        return Head(size, weight if weight.is_cuda else weight[:size])

    def roles(self) -> dict[str, Role]:
        roles = {}
        for name, weight in self.named_parameters():
            if name in ("embedding.weight", "head.weight"):
                roles[name] = Role("embedding")
            elif name.endswith("qkv.weight"):
                roles[name] = Role("matrix", fused=(self.shape.width,) * 3)
            else:
                roles[name] = Role("matrix" if weight.dim() == 2 else "other")
        return roles

    def next_logits(self, inputs: Tensor, cache: dict[Any, Any]) -> Tensor:
        start = cache[0][0].shape[2] if cache else 0
        angles = self._angles(start + torch.arange(inputs.shape[1], device=inputs.device)[None])
        x = self.embedding(inputs)
        for number, layer in enumerate(self.layers):
            x = layer(x, *angles, None, cache.setdefault(number, []))
        return self.output_head()(self.norm(x[:, -1]))

    def recompute_layers(self) -> None:
        self._recomputes = True

    def to_transformers(self, context: int) -> Any:
        return as_neox(self, context)

    def grown(self, vocab_size: int) -> "Transformer":
        """The same model with more ids, which start as the mean of the others."""
        size, weights = self.shape.vocab_size, self.state_dict()
        for name in ("embedding.weight", "head.weight"):
            known = weights[name][:size]
            more = known.mean(0).expand(vocab_size + -vocab_size % _VOCAB_MULTIPLE - size, -1)
            weights[name] = torch.cat([known, more])
        return replace(self.shape, vocab_size=vocab_size).from_weights(weights)
