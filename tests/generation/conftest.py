import pytest

from headwise.acceleration.language_model import FusedLanguageModel


@pytest.fixture
def passes(monkeypatch):
    """For each native step that was served, how many slots of each text it computed."""
    seen, step = [], FusedLanguageModel.step

    def counted(self, ids, keep, *others):
        logits = step(self, ids, keep, *others)
        seen.append([ids.shape[1]] * len(ids) if keep is None else keep[:, -ids.shape[1] :].sum(1).tolist())
        return logits

    monkeypatch.setattr(FusedLanguageModel, "step", counted)
    return seen
