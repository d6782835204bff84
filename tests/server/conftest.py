import pytest

from tests.support.checkpoints import run_checkpoints_in_process


@pytest.fixture
def in_process_checkpoints(monkeypatch):
    """Stores that open after this fixture take their checkpoints without a child process."""
    run_checkpoints_in_process(monkeypatch)


@pytest.fixture
def log_url(postgres, in_process_checkpoints):
    """The URL of an empty database for a shared log."""
    return postgres.create_database()
