import pytest
import yaml

from tests.helpers import Project, run_inline


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("blocks"))
    project.add("random", 300)
    project.add("counting", [f"{i} " + "0123456789" * 6 for i in range(300)])
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        project.build(validation_tokens=3000)
    return project.output


@pytest.fixture
def configure(blocks, tmp_path):
    """Writes a tiny config as NAME.yaml, with NAME as its output."""
    from sgt_ray.training.config import TrainConfig

    def configure(name="run", **changes):
        settings = {
            "data": str(blocks),
            "output": name,
            "model": {"layers": 2, "width": 32, "heads": 2},
            "seq_len": 32,
            "global_batch": 8,
            "steps": 30,
            "learning_rate": 0.005,
            "warmup_steps": 3,
            "checkpoint_every": 10,
            "device": "cpu",
        }
        path = tmp_path / f"{name}.yaml"
        path.write_text(yaml.safe_dump(settings | changes))
        return TrainConfig.load(path)

    return configure
