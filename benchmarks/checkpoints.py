"""Saves and resumes a run through an S3 server on loopback that limits each connection's speed."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

WsgiApp = Callable[[dict[str, Any], Any], Iterable[bytes]]


def serve(bytes_per_second: float) -> str:
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto: WsgiApp = DomainDispatcherApplication(create_backend_app)

    def slowed(request: dict[str, Any], start: Any) -> Iterator[bytes]:
        time.sleep(int(request.get("CONTENT_LENGTH") or 0) / bytes_per_second)
        for chunk in moto(request, start):
            time.sleep(len(chunk) / bytes_per_second)
            yield chunk

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, slowed, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.port}"


def time_one_version(config: str) -> dict[str, float]:
    """It uses only the documented `train`, so that it runs on any release."""
    from sgt_ray.training import train

    def train_to(last: int) -> dict[int, float]:
        reached = {}

        def report(metrics: dict[str, float]) -> None:
            reached[int(metrics["step"])] = time.monotonic()
            if metrics["step"] == last:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            train(config, report=report)
        return reached

    reached, saved = train_to(2), time.monotonic()
    loaded = train_to(3)[3]
    return {"waited": reached[2] - reached[1], "save": saved - reached[1], "load": loaded - saved}


def write_config(work: Path, output: str, width: int) -> Path:
    (work / "ids.jsonl").write_text(f"{json.dumps({'ids': [5] * 8})}\n" * 10)
    settings = {"objective": "mlm", "mlm": {"vocab_size": 8, "mask_id": 4, "special_ids": [0]}}
    shape = {"model": {"layers": 4, "width": width, "heads": 4}, "seq_len": 8, "global_batch": 1}
    steps = {"steps": 9, "warmup_steps": 0, "checkpoint_every": 2, "log_every": 1, "device": "cpu"}
    config = work / "train.yaml"
    config.write_text(
        json.dumps({"data": "ids.jsonl", "output": output} | settings | shape | steps)
    )
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    parser.add_argument("--megabytes-per-second", type=float, default=2)
    parser.add_argument("--width", type=int, default=512, help="of the model")
    parser.add_argument("--time", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        print(json.dumps(time_one_version(arguments.time)))
        return

    import boto3

    os.environ.pop("AWS_ENDPOINT_URL_S3", None)
    os.environ.update(
        AWS_ENDPOINT_URL=serve(arguments.megabytes_per_second * 1e6),
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_EC2_METADATA_DISABLED="true",
    )
    bucket = boto3.resource("s3").create_bucket(Bucket="runs")
    trees = {"this": Path(__file__).parent.parent, "other": arguments.against}
    times = {}
    for name in filter(trees.get, trees):
        with tempfile.TemporaryDirectory() as work:
            config = write_config(Path(work), f"s3://runs/{name}", arguments.width)
            own = os.environ | {"PYTHONPATH": str(trees[name].resolve()), "XDG_CACHE_HOME": work}
            printed = subprocess.check_output([sys.executable, __file__, "--time", config], env=own)
        times[name] = json.loads(printed)
        size = sum(file.size for file in bucket.objects.filter(Prefix=f"{name}/checkpoints"))
        seconds = ", ".join(f"{what} {value:.1f} s" for what, value in times[name].items())
        print(f"{name}: {size / 1e6:.0f} MB, {seconds}")
    for what in ("save", "load") if arguments.against else ():
        print(f"{what}: {times['other'][what] / times['this'][what]:.1f}x as fast")


if __name__ == "__main__":
    main()
