"""Speeds up the tests that take checkpoints."""

from nodekin_server.store.checkpoint_job import write_next_checkpoint


def replace_checkpoint_job(monkeypatch, job):
    """Makes each store that opens afterwards call `job` in place of starting a child process.

    `job` has the parameters of `write_next_checkpoint`.
    """
    monkeypatch.setattr(
        "nodekin_server.store.store.write_next_checkpoint_in_subprocess",
        lambda generation, output_directory, model_directory, _: job(
            generation, output_directory, model_directory
        ),
    )


def run_checkpoints_in_process(monkeypatch):
    """Calls `write_next_checkpoint` in this process, which avoids a child's startup time of a second."""
    replace_checkpoint_job(monkeypatch, write_next_checkpoint)
