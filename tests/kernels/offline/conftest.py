import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest


@pytest.fixture(scope="session")
def compiler():
    """Calls a function in a process where Triton compiles. In this one it may interpret, and cannot switch."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
            pool.submit(int).result()  # starts the process
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()
