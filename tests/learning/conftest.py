import pytest
import torch
from toy import cnn, digits, trained


@pytest.fixture(scope="session")
def data():
    return digits()


@pytest.fixture(scope="session")
def dense(data):
    torch.manual_seed(0)
    return trained(cnn(), data[0])
