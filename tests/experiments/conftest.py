import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

sys.path.append(str(Path(__file__).parent))  # Workers and configurations find study_toys by name.

from study_toys import FAULTS, GOALS, Corridor, Tank, pushers

import pyro_vt as vt


@pytest.fixture
def family():
    return vt.Family(Corridor, GOALS, pushers(), gamma=0.9, steps=30, free_steps=True)


@pytest.fixture(autouse=True)
def faults():
    FAULTS.clear()
    Corridor.steps_taken = 0
    Tank.paid.clear()
    return FAULTS


@pytest.fixture
def quick_plots(monkeypatch):
    """Drawing takes longer than these experiments do."""
    monkeypatch.setattr(vt.Results, "plot", lambda self, ax: None)
    monkeypatch.setattr("pyro_vt.experiments.report.Figure", Mock())
