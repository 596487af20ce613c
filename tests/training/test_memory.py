"""`micro_batch: auto`, on a machine whose memory the test sets."""

from types import SimpleNamespace

import pytest
import torch

from sgt_ray import SgtError
from sgt_ray.training import hardware, loss, memory
from sgt_ray.training.objectives import make_objective
from sgt_ray.training.step import Stepper
from tests.helpers import write_rows
from tests.training.helpers import like_llama, prepared, random_batch, run


def test_allocations_are_counted_once_and_for_as_long_as_they_live():
    earlier = torch.zeros(1000)
    with memory.Allocations() as allocations:
        kept = earlier[:10].add_(1) * 2
        torch.ones(100).view(10, 10).t().mul(2)
    assert (allocations.live, allocations.peak) == (kept.nbytes, 840)


def bytes_for(rows):
    stepper = prepared(micro_batch=rows)
    with memory.Allocations() as allocations:
        stepper.accumulate(random_batch(rows, 32))
    return allocations.peak


@pytest.mark.parametrize(("fitting", "chosen"), [(1, 1), (5, 5), (13, 12), (99, 24)])
def test_auto_takes_the_fewest_passes_that_fit_and_never_tries_more(
    configure, monkeypatch, fitting, chosen
):
    monkeypatch.setattr(loss, "_chunk_tokens", lambda states: 32)  # A row, as on a GPU.
    weights = sum(weight.numel() for weight in prepared().weights.master.values())
    room = (bytes_for(fitting) + bytes_for(fitting + 1)) // 2
    machine = SimpleNamespace(total=2 * (16 * weights + room))
    sizes, accumulate = [], Stepper.accumulate
    monkeypatch.setattr("psutil.virtual_memory", lambda: machine)
    monkeypatch.setattr(
        Stepper, "accumulate", lambda *a: sizes.append(a[0].micro_batch) or accumulate(*a)
    )
    for steps in (1, 2):  # The second resumes.
        notes = run(configure(micro_batch="auto", global_batch=24, steps=steps))[1]
        assert f"micro_batch: {chosen} of a worker's 24" in notes
        assert sizes[-1] == max(sizes) == chosen


@pytest.mark.parametrize("objective", ["clm", "mlm"])
def test_the_batch_that_is_measured_takes_as_much_as_a_real_one(configure, tmp_path, objective):
    """Masks take memory, and a model makes one only for several documents or for padding."""
    keys = {"model": like_llama(), "document_mask": True}
    if objective == "mlm":
        rows = write_rows(tmp_path / "ids.jsonl", [{"ids": [9] * n} for n in range(57, 65)])
        keys = {"objective": "mlm", "data": rows, "mlm": {"vocab_size": 256}}
    made = make_objective(configure(**keys, seq_len=64), None, 0, 1)
    stepper, peaks = prepared(**keys), []
    for batch in (made.batch(0), made.largest_batch(8)):
        with memory.Allocations() as allocations:
            stepper.weights.model.hidden(batch)
        peaks.append(allocations.peak)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)


def test_running_out_of_memory_says_what_to_set(configure, monkeypatch):
    def full(stepper, batch):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Stepper, "accumulate", full)
    with pytest.raises(SgtError, match=r"ran out of memory.*`micro_batch: auto`"):
        run(configure())


def test_a_model_that_no_memory_holds_is_named(configure):
    with pytest.raises(SgtError, match=r"The machine ran out of memory\. Set `activation_check"):
        run(configure(model={"layers": 1, "width": 2**25, "heads": 2}, micro_batch="auto"))


def test_a_gpu_that_only_emulates_bf16_computes_in_fp32(monkeypatch):
    monkeypatch.setattr(
        "torch.cuda.is_bf16_supported", lambda including_emulation: including_emulation
    )
    assert hardware.compute_dtype(torch.device("cuda")) == torch.float32
