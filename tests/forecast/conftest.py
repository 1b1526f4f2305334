"""Fixtures of the forecast tests."""

import numpy as np
import pytest
from scipy.special import ndtri

from upweight.forecast.checkpoints import PretrainedCheckpoint


@pytest.fixture
def fake_checkpoint(monkeypatch):
    """Replace the network by a normal distribution about the mean of the last seven steps."""

    def predict_quantiles(self, contexts, future):
        levels = np.linspace(0.1, 0.9, 9)
        values = [context[0][~np.isnan(context[0])][-7:] for context in contexts]
        quantiles = np.array([each.mean() + each.std() * ndtri(levels) for each in values])
        return levels, quantiles[:, None].repeat(future.shape[1], axis=1)

    monkeypatch.setattr(PretrainedCheckpoint, "predict_quantiles", predict_quantiles)
    monkeypatch.setattr(PretrainedCheckpoint, "from_name", lambda n: PretrainedCheckpoint(n, "0"))
