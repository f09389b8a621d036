import importlib.util
import os
import secrets

import pytest

from mx_rec import files
from mx_rec.compat import tf
from tests.support import s3

IS_TENSORFLOW_1 = tf.VERSION.startswith("1.")


@pytest.fixture(scope="session")
def store():
    """One for the process, since its S3 client reads the environment once. That is left as it is."""
    has_client = IS_TENSORFLOW_1 or importlib.util.find_spec("tensorflow_io")
    if not (has_client and s3.SERVER_PYTHON.exists()):
        pytest.skip("needs an S3 client, and the development environment for the server")
    with s3.server(IS_TENSORFLOW_1) as environment:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        yield s3.Store()


@pytest.fixture
def bucket(store):
    """An empty directory on the S3 server."""
    return files.path_of(s3.BUCKET) / secrets.token_hex(4)


@pytest.fixture
def ram():
    if IS_TENSORFLOW_1:
        pytest.skip("this TensorFlow has no ram://")
    return files.path_of(f"ram://{secrets.token_hex(4)}")


@pytest.fixture(params=["ram", "bucket"])
def root(request):
    return request.getfixturevalue(request.param)
