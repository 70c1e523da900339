import os
import signal

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import HealthCheck, settings

from onnxsplit import split_to_folder
from onnxsplit.cli.main import main

from .models import awkward as awkward_models

# A shell's background job ignores Ctrl-C, which some tests send to themselves or to a child.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("ONNXSPLIT_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def awkward(tmp_path):
    """Build an awkward model by name, and give its path."""
    return lambda name: awkward_models.build(name, tmp_path / "source")


@pytest.fixture
def chain(awkward):
    return awkward("plain_chain")


@pytest.fixture
def parts(chain, tmp_path):
    """The plain chain, split in four."""
    split_to_folder(chain, tmp_path / "parts", 4, verify=False)
    return tmp_path / "parts"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command in `tmp_path`, and give its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refused(cli, tmp_path):
    """Run a command that must give one error, exit 2 and write nothing; give the error."""

    def run(*arguments):
        before = set(tmp_path.rglob("*"))
        status, out, error = cli(*arguments)
        assert (status, out) == (2, "")
        assert error.startswith("error: ") and error.count("\n") == 1
        assert set(tmp_path.rglob("*")) == before
        return error

    return run
