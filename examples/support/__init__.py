"""What the example scripts share beside models and data."""

import io
import os
import sys
import warnings

# TensorFlow reads this once, on import, so scripts import this package before it.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# A console that cannot show a sample must not end the run.
if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="backslashreplace")
# A GRU obeys its mask, but warns that it does not hand it on. The models pass masks by name.
warnings.filterwarnings("ignore", r"Layer .* \(of type (GRU|Bidirectional)\) was passed an input")
