import os

import pytest

from npu_assets.encoders.torch_environment import VARIABLE


@pytest.fixture(scope="session")
def torch_python():
    """Tests never install the locked PyTorch, which takes gigabytes."""
    if not os.environ.get(VARIABLE):
        pytest.skip(f"{VARIABLE} names no Python with PyTorch; .ci/torch makes one")
    return os.environ[VARIABLE]
