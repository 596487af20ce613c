"""What a run says of itself: metrics.jsonl, its report, Weights & Biases, and its speed."""

import json
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from sgt_ray import SgtError, storage
from sgt_ray.training import loop, train
from sgt_ray.training.checkpoints import history
from tests.helpers import ANNEAL, MAIN, succeed, wait_for, write_rows
from tests.training.helpers import logged, run


def test_every_logged_step_has_one_line_however_often_it_was_taken(configure, output):
    config = configure(output=output, log_every=2, steps=24)
    before = run(config, stop_at=16)[0]
    assert logged(config) == before and [line["step"] for line in before[-4:]] == [10, 12, 14, 16]
    url = f"{output}/metrics.jsonl"
    storage.write(url, storage.read(url) + b'{"step": 17, "lo')  # As a crash cuts it.
    after = run(config)[0]
    assert logged(config) == before[:-3] + after and after[0]["step"] == 11
    names = {"loss", "learning_rate", "gradient_norm", "tokens_per_second", "val_loss/random"}
    assert names <= after[-1].keys()
    run(config)
    assert logged(config) == before[:-3] + after


def test_a_users_lines_and_a_finished_runs_curves_are_not_lost(configure):
    run(config := configure(steps=12), stop_at=10)
    path, own = Path(config.output, "metrics.jsonl"), '{"step": 99, "exam": 0.3}\nto do\n'
    path.write_text(path.read_text() + own)
    succeed("report", config.output)
    run(config)
    finished = path.read_text()
    assert own in finished
    shutil.rmtree(Path(config.output, "checkpoints"))
    run(config)
    assert [one.read_text() for one in Path(config.output).glob("metrics-*.jsonl")] == [finished]


def test_metrics_reach_s3_between_checkpoints(configure, bucket, monkeypatch):
    monkeypatch.setattr("sgt_ray.training.logs._UPLOAD_SECONDS", 0.01)
    config, seen = configure(output=f"s3://{bucket.name}/run", steps=3), []

    def report(metrics):
        if metrics["step"] == 1:
            seen.extend(
                wait_for(lambda: any(bucket.objects.filter(Prefix="run/m")) and logged(config))
            )

    train(config, report=report, quiet=True)
    assert [line["step"] for line in seen] == [1]


def test_another_programs_metrics_are_not_replaced(configure):
    config = configure()
    storage.write(f"{config.output}/metrics.jsonl", b"mine")
    with pytest.raises(SgtError, match=r"metrics\.jsonl"):
        run(config)
    assert storage.read(f"{config.output}/metrics.jsonl") == b"mine"


@pytest.fixture
def charts(monkeypatch):
    """Each chart's curves, as lists of points, and the steps at which it has a mark."""
    from sgt_ray.report import charts

    drawn, data_url = [], charts.data_url

    def recording(figure):
        [axes] = figure.axes
        is_curve = {line: line.get_transform() is axes.transData for line in axes.lines}
        curves = [line.get_xydata().tolist() for line in axes.lines if is_curve[line]]
        marks = [line.get_xdata()[0] for line in axes.lines if not is_curve[line]]
        drawn.append(SimpleNamespace(curves=curves, marks=marks))
        return data_url(figure)

    monkeypatch.setattr(charts, "data_url", recording)
    return drawn


@pytest.mark.filterwarnings("error::UserWarning:sgt_ray.report")
def test_the_report_draws_a_run_that_is_going_on(staged, charts):
    staged.build(stages=[MAIN, ANNEAL], overwrite=True)
    config = staged.config("<b>run", validate_every=5)
    run(config, stop_at=7)

    def report(metrics):
        if metrics["step"] == 16:
            succeed("report", config.output)

    train(config, report=report, quiet=True)
    names = [["loss", "val_loss"], ["val_loss/a", "val_loss/b"]]
    names += [["learning_rate"], ["gradient_norm"], ["tokens_per_second"]]
    lines = logged(config)[:16]
    for chart, some in zip(charts, names, strict=True):
        assert chart.curves == [[[one["step"], one[n]] for one in lines if n in one] for n in some]
        assert chart.marks == [0, 12, 5]
    page = Path(config.output, "report.html").read_text()
    assert "Step 16 of 20" in page and "anneal from step 13" in page and "<b>" not in page
    succeed("report", config.output)
    assert "Step 20 of 20" in Path(config.output, "report.html").read_text()


def test_a_run_from_before_metrics_jsonl_is_told_apart_from_a_build(configure):
    run(config := configure(steps=1))
    for name in ("sgt-run.json", "metrics.jsonl"):
        Path(config.output, name).unlink()
    with pytest.raises(SgtError, match=r"has no sgt-run\.json.*tensorboard"):
        succeed("report", config.output)


def test_show_knows_of_a_new_stage_before_the_next_checkpoint(staged, capsys):
    def shown(step):
        succeed("show", "--step", step, "--config", staged.folder / "run.yaml", "--json")
        passages = json.loads(capsys.readouterr().out)
        return [(one["position"] + one["start"], one["text"]) for one in passages]

    keys = {"checkpoint_every": 100}
    run(staged.config(steps=15, **keys))
    in_the_second_epoch = shown(14)
    staged.build(stages=[MAIN, ANNEAL])
    run(config := staged.config(**keys), stop_at=17)
    assert history.entries(config.output)[0].step == 15
    early = [shown(14), shown(17)]
    run(config)
    assert early == [in_the_second_epoch, shown(17)]


@pytest.mark.process
def test_wandb_gets_the_same_metrics_under_one_id_and_stops_no_run(
    configure, monkeypatch, tmp_path, capsys
):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    def records(path):
        """Their file has a header of 7 bytes, and so has each record. These fill no block."""
        content, at = path.read_bytes(), 7
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            yield Record.FromString(content[at + 7 : at + 7 + size])
            at += 7 + size

    def kill_its_process(metrics):
        for process in set(psutil.Process().children()) - set(others):
            if metrics["step"] == 2:
                process.kill()

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    config = configure(wandb={"project": "tiny"}, steps=12, log_every=4)
    try:
        run(config, stop_at=10)
        shutil.move(Path(config.output, "wandb"), tmp_path / "first")
        run(config)
        wandb.teardown()
        others = psutil.Process().children()
        train(configure("cut", wandb={"project": "tiny"}, log_every=1), report=kill_its_process)
    finally:
        wandb.teardown()
    assert capsys.readouterr().err.count("Only metrics.jsonl gets the metrics") == 1
    assert history.entries(str(tmp_path / "cut"))[0].step == 30
    files = [*tmp_path.glob("first/offline-*/*.wandb"), *tmp_path.glob("run/*/offline-*/*.wandb")]
    found = [record for file in files for record in records(file)]
    [(_, project)] = {(one.run.run_id, one.run.project) for one in found if one.HasField("run")}
    sent = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in one.history.item}
        for one in found
        if one.HasField("history")
    ]
    ours = [{name: value for name, value in one.items() if name[0] != "_"} for one in sent]
    assert (len(files), project, ours) == (2, "tiny", logged(config))


def test_wandb_without_a_key_is_refused_before_any_work(configure, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    with pytest.raises(SgtError, match="wandb login"):
        run(config := configure(wandb={"project": "tiny"}))
    assert not history.entries(config.output)


@pytest.fixture
def clock(monkeypatch):
    """By it a step takes 2 seconds, a validation 100, and a checkpoint 10."""
    from sgt_ray.training.checkpoints.saving import Saver
    from sgt_ray.training.step import Stepper

    clock = SimpleNamespace(now=0)
    clock.perf_counter = lambda: clock.now

    def slow_down(owner, name, seconds):
        real = getattr(owner, name)

        def slow(*arguments):
            clock.now += seconds
            return real(*arguments)

        monkeypatch.setattr(owner, name, slow)

    slow_down(Stepper, "__call__", 2)
    slow_down(loop, "validate", 100)
    slow_down(Saver, "save", 10)
    for module in ("loop", "metrics"):
        monkeypatch.setattr(f"sgt_ray.training.{module}.time", clock, raising=False)
    return clock


def test_the_time_left_counts_validation_and_checkpoints(configure, clock):
    config, lines = configure(steps=11, validate_every=3, checkpoint_every=4, log_every=1), []
    train(config, report=lambda metrics: lines.append(metrics | {"now": clock.now}), quiet=True)
    ends = [line["now"] + line["seconds_left"] for line in lines[4:]]
    assert ends == [clock.now] * 7 == [11 * 2 + 4 * 100 + 3 * 10] * 7
    assert {line["tokens_per_second"] for line in lines} == {8 * 32 / 2}


def test_padding_counts_for_neither_speed_nor_mfu(configure, tmp_path, clock):
    names = count()

    def speed(*lengths):
        path = tmp_path / f"{next(names)}.jsonl"
        data = write_rows(path, [{"ids": [5] * length} for length in lengths])
        keys = {"objective": "mlm", "mlm": {"vocab_size": 9, "mask_id": 4, "special_ids": [0]}}
        [line] = run(configure(path.stem, data=data, steps=1, peak_tflops=1, **keys))[0]
        return line["tokens_per_second"], line["mfu"]

    (full, full_mfu), (padded, padded_mfu) = speed(*[32] * 8), speed(32, *[2] * 7)
    assert (full, padded) == (8 * 32 / 2, (32 + 7 * 2) / 2)
    assert 0.9 * padded / full < padded_mfu / full_mfu < padded / full
