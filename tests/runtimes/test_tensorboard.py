import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_attention as ka


def test_the_monitor_s_figures_reach_tensorboard(tmp_path):
    model = keras.Sequential([keras.Input((None, 8)), ka.AttentionPooling(name="pool")])
    model.compile("adam", "mse")
    x = np.ones((2, 4, 8))
    callbacks = [ka.inspection.AttentionMonitor(x), keras.callbacks.TensorBoard(tmp_path)]
    model.fit(x, x[:, 0], verbose=0, callbacks=callbacks)
    (event,) = EventAccumulator(str(tmp_path / "train")).Reload().Tensors("epoch_pool/entropy")
    assert tf.make_ndarray(event.tensor_proto) == pytest.approx(np.log(4))
