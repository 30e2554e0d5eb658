import pytest
import tensorflow as tf


@pytest.fixture
def uncompiled():
    """For a test of what `Generator` reads or decides. Compiling would take most of its time."""
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)
