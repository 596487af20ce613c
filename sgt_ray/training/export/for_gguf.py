"""A model as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

from pathlib import Path

import gguf
import torch

from sgt_ray.errors import SgtError
from sgt_ray.training.export.gguf_model import add_sizes, add_weights
from sgt_ray.training.export.gguf_tokenizer import add_prompting, add_vocabulary
from sgt_ray.training.export.llama_cpp import ARCHITECTURES, obstacles
from sgt_ray.training.export.modelfile import modelfile
from sgt_ray.training.export.tokenizer import exported_tokenizer
from sgt_ray.training.inference.text_model import TextModel


def write_gguf(source: TextModel, folder: Path, dtype: str, name: str) -> list[str]:
    """Gives what to tell the user."""
    prompting, ours = source.prompting, source.encoder.tokenizer
    reasons = obstacles(source.weights.shape, ours)
    if prompting.stop_text:
        reasons.append(
            f"It ends a turn with {prompting.stop_text!r}, which is no token to stop at."
        )
    if reasons:
        head = f"llama.cpp would not run {source.url} as it was trained:"
        raise SgtError("\n- ".join([head, *reasons]))

    context = source.checkpoint.state.longest_seq_len if source.checkpoint else source.context
    model = source.weights.model(torch.device("cpu")).to_transformers(context)
    config, tokenizer = model.config.to_dict(), exported_tokenizer(prompting)
    if len(tokenizer) > config["vocab_size"]:
        raise SgtError(f"{source.url} has fewer ids than its tokenizer, which llama.cpp refuses.")
    # A template of the user's may do without the BOS that the documents had.
    first_id = next((id for id in tokenizer("").input_ids if id == prompting.prompt("a")[0]), None)

    writer = gguf.GGUFWriter(folder / "model.gguf", ARCHITECTURES[config["model_type"]])
    writer.add_name(name)
    add_sizes(writer, config, context)
    add_vocabulary(writer, tokenizer, config["vocab_size"])
    add_prompting(writer, tokenizer, first_id, prompting.stop_ids)
    notes = add_weights(writer, model, dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    first = "" if first_id is None else ours.spelling(first_id)
    try:
        text = modelfile(tokenizer, first, list(map(ours.spelling, prompting.stop_ids)), context)
    except SgtError as error:
        return [*notes, f"There is no Modelfile, since Ollama would prompt it otherwise: {error}."]
    (folder / "Modelfile").write_text(text, "utf-8")
    return notes
