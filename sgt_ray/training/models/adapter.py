"""Any causal LM of transformers, behind our protocol."""

import inspect
import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from sgt_ray.errors import SgtError
from sgt_ray.training.batch import Batch
from sgt_ray.training.library import explaining, transformers
from sgt_ray.training.models.adapter_roles import roles_in
from sgt_ray.training.models.protocol import Head, Hidden, LanguageModel, Role, Shape

_PREFIX = "inner."


@dataclass(frozen=True)
class AdapterShape(Shape):
    """This is the config of a transformers model."""

    kind = "transformers"
    may_have_spare_ids = True

    vocab_size: int
    config: dict[str, Any]
    """The content of its config.json."""
    causal: bool = True

    @classmethod
    def of(cls, config: Any) -> Self:
        fields = json.loads(config.to_json_string(use_diff=False))
        return cls(config.get_text_config().vocab_size, fields)

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @cached_property
    def skeleton(self) -> Any:
        """The model without weights."""
        with explaining(f"transformers cannot make this {self.model_type}"), torch.device("meta"):
            return self.initialised().inner

    @property
    def context(self) -> int | None:
        limit = getattr(self._config().get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def has_rope(self) -> bool:
        return bool(self.config.get("rope_parameters"))

    def flops_per_token(self, seq_len: int) -> int:
        """Counted as for the SGT model. Of experts, only those that a token passes count."""
        model, config = self.skeleton, self.skeleton.config.get_text_config()
        tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        weights = self.vocab_size * model.get_input_embeddings().weight.shape[1]
        tables.add(id(getattr(model.get_output_embeddings(), "weight", None)))
        for name, weight in model.named_parameters():
            if weight.dim() == 3 and ".experts." in name:
                weights += weight[0].numel() * getattr(config, "num_experts_per_tok", len(weight))
            elif weight.dim() > 1 and id(weight) not in tables:
                weights += weight.numel()
        if not (heads := getattr(config, "num_attention_heads", 0)):
            return 6 * weights
        width = heads * (config.to_dict().get("head_dim") or config.hidden_size // heads)
        return 6 * weights + 12 * config.num_hidden_layers * width * seq_len

    def initialised(self) -> "Adapter":
        auto = transformers().AutoModelForCausalLM
        return Adapter(auto.from_config(self._config(), dtype=torch.float32))

    def from_weights(self, weights: dict[str, Tensor]) -> "Adapter":
        """Through `from_pretrained`, which knows the names that earlier versions gave them."""
        own = {name.removeprefix(_PREFIX): weight for name, weight in weights.items()}
        where = {"pretrained_model_name_or_path": None, "config": self._config(), "state_dict": own}
        return Adapter.load(type(self.skeleton), "the checkpoint", where)

    def _config(self) -> Any:
        with tempfile.TemporaryDirectory() as folder, explaining("Cannot read the model's config"):
            Path(folder, "config.json").write_text(json.dumps(self.config))
            return transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)


class Adapter(LanguageModel):
    """An adapter is a transformers model, which it keeps as `inner`."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner, self.shape = inner, AdapterShape.of(inner.config)
        kinds = inner._no_split_modules or ()
        stacks = (stack for stack in inner.modules() if isinstance(stack, nn.ModuleList))
        self.layers = [
            layer for stack in stacks for layer in stack if type(layer).__name__ in kinds
        ]

    @classmethod
    def load(cls, kind: Any, name: str, where: dict[str, Any]) -> Self:
        with explaining(f"Cannot load the weights of {name}"):
            inner, found = kind.from_pretrained(
                **where, dtype=torch.float32, output_loading_info=True
            )
        if missing := sorted(found["missing_keys"]):
            raise SgtError(f"{name} lacks {len(missing)} weight(s), such as {missing[0]}.")
        return cls(inner)

    def hidden(self, batch: Batch) -> Hidden:
        """Padding comes last, where a causal model does not see it."""
        result = self.inner(input_ids=batch.inputs, use_cache=False)
        if not torch.is_tensor(balance := result.get("aux_loss")):
            return Hidden(result.logits)
        weight = getattr(self.inner.config, "router_aux_loss_coef", 0.01)
        return Hidden(result.logits, weight * balance)

    def output_head(self) -> Head:
        return Head(self.shape.vocab_size)

    def roles(self) -> dict[str, Role]:
        return {_PREFIX + name: role for name, role in roles_in(self.inner, self.layers).items()}

    def recompute_layers(self) -> None:
        with explaining("activation_checkpointing"):
            self.inner.activation_checkpointing_enable()

    def to_transformers(self, context: int) -> Any:
        return self.inner

    @torch.no_grad()
    def try_out(self) -> None:
        """Some configs make a model that cannot run, or one that reads the token to predict."""
        kind, device = self.inner.config.model_type, self.inner.device
        with explaining(f"This {kind} does not run. Check its sizes against each other"):
            logits = self.eval()(torch.tensor([[5, 6, 7], [5, 6, 8]], device=device))
        if not torch.allclose(logits[0, :2], logits[1, :2], atol=1e-3):
            raise SgtError(
                f"This {kind} sees later tokens, so it cannot be trained as a causal LM."
            )

    def next_logits(self, inputs: Tensor, cache: dict[Any, Any]) -> Tensor:
        """A model that has no usual cache reads everything again."""
        takes = inspect.signature(self.inner.forward).parameters
        name = next((name for name in ("cache", "past_key_values") if name in takes), None)
        if "ids" in cache:
            inputs = torch.cat([cache.pop("ids"), inputs], 1)
        result = self.inner(input_ids=inputs, use_cache=bool(name), **cache)
        past = getattr(result, name, None) if name else None
        cache.update({"ids": inputs} if past is None else {name: past})
        return result.logits[:, -1]

    def grown(self, vocab_size: int) -> Self:
        size = self.shape.vocab_size
        self.inner.resize_token_embeddings(vocab_size, mean_resizing=False)
        for table in (self.inner.get_input_embeddings(), self.inner.get_output_embeddings()):
            for weight in table.parameters():
                weight.data[size:] = weight.data[:size].mean(0)
        return type(self)(self.inner)
