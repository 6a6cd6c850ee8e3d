import os

import pytest
import torch
from hypothesis import settings
from toy import cnn, digits, trained

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    return digits()


@pytest.fixture(scope="session")
def dense(data):
    torch.manual_seed(0)
    return trained(cnn(), data[0])
