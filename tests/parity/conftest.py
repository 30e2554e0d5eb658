import numpy as np
import pytest


@pytest.fixture
def check(request):
    errors = []

    def compare(ours, theirs, real):
        errors.append(np.abs(ours.numpy() - theirs)[real].max() / np.abs(theirs[real]).max())
        assert errors[-1] < 1e-4

    yield compare
    print(f" {request.node.name}: worst of {len(errors)} is {max(errors):.1e} of the output's size")
