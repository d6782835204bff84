import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("scenario", "environment", "fork_count", "expected"),
    [
        ("unused", {}, 1, "worked"),
        ("idle", {}, 3, "worked"),
        ("short calls", {}, 8, "worked"),
        ("abandoned stream", {}, 1, "worked"),
        ("closed AsyncClient", {}, 1, "worked"),
        ("unused", {"GRPC_ENABLE_FORK_SUPPORT": "0"}, 1, "worked"),
        ("idle", {"GRPC_ENABLE_FORK_SUPPORT": "0"}, 1, "raised"),
        ("long call", {}, 1, "raised"),
        ("open stream", {}, 1, "raised"),
        ("open AsyncClient", {}, 1, "raised"),
    ],
)
def test_client_in_a_forked_child_succeeds_or_raises(
    get_fixture, serve, scenario, environment, fork_count, expected
):
    script, address = Path(__file__).with_name("fork_scenarios.py"), serve(get_fixture("plain")).address
    result = subprocess.run(
        [sys.executable, script, scenario, address, str(fork_count)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout.splitlines()) == (0, [expected] * fork_count), result.stderr
