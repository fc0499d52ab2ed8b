"""What the other tests assume of their own helpers."""

import numpy as np
import pytest

from tests.support import models

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("widths", [(16, 32), (257, 129, 300), (500, 500, 500), (1024, 256, 10)])
def test_the_main_models_outputs_are_distinct(widths, tmp_path):
    """Otherwise a comparison of outputs would pass with wrong weights."""
    (raw,) = models.run(models.save(models.mlp(*widths), tmp_path / "m.onnx"))
    outputs = np.frombuffer(raw, np.float32)
    assert np.abs(outputs).max() < 1
    assert len(np.unique(outputs)) > 0.99 * len(outputs)
