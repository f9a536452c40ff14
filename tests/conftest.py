import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# There is one xdist worker for each core, and torch and NumPy read this when they are imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import icitris_learn


@pytest.fixture(autouse=True, scope="session")
def _skip_verdicts_after_fit():
    """Verdicts take longer than these tests' short trainings, so a test must ask for them."""
    icitris_learn.fit.__kwdefaults__["on_verdicts"] = None


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the reference data (../shared/data) are not beside this checkout")
    return directory


@pytest.fixture(scope="session")
def minari():
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    reason = f"the minari extra is not installed on {python}; its h5py has no build for Python 3.15"
    pytest.importorskip("h5py", reason=reason)
    return pytest.importorskip("minari", reason=reason)
