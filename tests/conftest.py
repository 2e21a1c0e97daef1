import gc
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.support import jobs, s3

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tests run side by side, and threads that spin would only hold each other up

# Tests that use one of these fixtures share its launches, and so must run in one of pytest's processes.
SHARED_LAUNCHES = (
    "ended",
    "launched",
    "launches",
    "troubled",
    "job",
    "compiled_job",
    "exact_runs",
    "with_everything",
    "ranks_on_gpu",
    "uneven",
)
SLOWEST = (
    "test_tuning",
    "test_recipes",
    "test_equivalence",
)  # their launches go first, so that no core is idle at the end


@pytest.fixture(scope="session")
def closed_port():
    """A port on loopback that refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory, closed_port):
    """What every test and every process that it starts runs in."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or --compile tries each instruction set in a new Python
        patch.setenv("HVDTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("OMPI_MCA_oob_tcp_if_include", "lo")
        patch.setenv("OMPI_MCA_btl_tcp_if_include", "lo")
        for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
            patch.delenv(name)  # a developer's own, which would lead to a real cloud
        closed = f"127.0.0.1:{closed_port}"  # whoever still looks for a metadata service looks here
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            patch.setenv(name, closed)
        for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT", "AZURE_POD_IDENTITY_AUTHORITY_HOST"):
            patch.setenv(name, f"http://{closed}")
        patch.setenv("CLOUDSDK_CONFIG", str(tmp_path_factory.mktemp("gcloud")))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each job compiles all of hvdtrain
        patch.delenv("SLURM_JOB_ID", raising=False)
        with jobs.preloading():
            yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def proxy(minio, monkeypatch, tmp_path):
    """s3:// leads through it, for this process and its jobs, and the cache is empty."""
    with s3.Proxy(minio.port) as proxy:
        for name, value in (proxy.environment | {"HVDTRAIN_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    from tests.support import clouds  # here, since the GPU tests run without its libraries

    with clouds.azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    from tests.support import clouds

    with clouds.gcs(tmp_path_factory.mktemp("gcs")) as server:
        yield server


@pytest.fixture(params=["minio", "azurite", "gcs"])
def cloud(request, monkeypatch, tmp_path):
    """Each kind of bucket in turn. Its addresses lead through `cloud.proxy`, and the cache is empty."""
    server = request.getfixturevalue(request.param)
    with s3.Proxy(server.port) as server.proxy:
        for name, value in (server.environment(server.proxy.url) | {"HVDTRAIN_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(scope="session")
def ended(tmp_path_factory, environment):
    """For each launch of tests/workers/equivalence.py: its folder, and what each rank ended with."""

    def launch(name):
        folder = tmp_path_factory.mktemp("workers")
        return folder, jobs.results_of("tests.workers.equivalence", launch=name, folder=folder)

    return jobs.SharedLaunches(launch)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that the tests import never become garbage, so the collector need not search them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        shared = next((name for name in SHARED_LAUNCHES if name in item.fixturenames), None)
        if shared:
            item.add_marker(pytest.mark.launch)
        # Other tests of a file share smaller fixtures, and the launches among them nothing.
        is_own = not shared and item.get_closest_marker("launch") and "run" not in item.fixturenames
        item.add_marker(pytest.mark.xdist_group(item.originalname if is_own else shared or item.path.stem))
    items.sort(key=lambda item: (not item.get_closest_marker("launch"), item.path.stem not in SLOWEST))


def pytest_runtest_setup(item):
    jobs.may_launch = bool(item.get_closest_marker("launch"))
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
