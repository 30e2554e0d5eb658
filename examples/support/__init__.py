"""What the example scripts share beside models and data."""

import os
import warnings

# TensorFlow reads this once, on import, so scripts import this package before it.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# A GRU obeys its mask, but warns that it does not hand it on. The models pass masks by name.
warnings.filterwarnings("ignore", r"Layer .* \(of type (GRU|Bidirectional)\) was passed an input")
