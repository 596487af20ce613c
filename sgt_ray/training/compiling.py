"""`torch.compile`, for a model's layers."""

import os
import shutil
import sysconfig
from importlib import import_module

from sgt_ray.errors import SgtError
from sgt_ray.training.models import LanguageModel


def require_compiler() -> None:
    """Triton builds a small Python module for its kernels, and fails obscurely where it cannot."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    header = os.path.join(sysconfig.get_path("include"), "Python.h")
    missing = []
    if not any(map(shutil.which, compilers)):
        missing.append(f"no C compiler ({' or '.join(compilers)})")
    if not os.path.exists(header):
        missing.append(f"no {header}")
    if missing:
        raise SgtError(
            f"torch.compile needs a C compiler and Python's headers, and this worker has "
            f"{' and '.join(missing)}. On Ubuntu: apt install gcc python3-dev. Or set "
            "`compile: false`, which is slower."
        )


def compile_layers(model: LanguageModel, lengths_vary: bool) -> None:
    """Layers share one compiled graph, so this takes the time of one.

    Each shape of a batch gets a graph of its own, which is the fastest. If `lengths_vary`, the
    second shape gets one that serves them all.
    """
    dynamo = import_module("torch._dynamo").config
    # Else a layer of transformers is not compiled when it recomputes, as it sets a variable.
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Past this many graphs, 8 by default, a layer runs uncompiled. Each kind of layer needs one
    # for each size of micro-batch that is tried, trained on or validated on.
    dynamo.recompile_limit = max(dynamo.recompile_limit, 64)
    for layer in model.layers:
        layer.compile(dynamic=None if lengths_vary else False)
