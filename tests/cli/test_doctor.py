import ctypes.util

import pytest

from tests.support.cli_runner import run_cli, run_cli_checked

requires_no_gpu = pytest.mark.skipif(
    ctypes.util.find_library("cuda") is not None, reason="there is an NVIDIA driver"
)


@requires_no_gpu
def test_doctor_reports_the_libraries_and_why_there_is_no_gpu(tmp_path):
    output = run_cli_checked("doctor", tmp_path)
    for expected_text in (
        "torch 2.",
        "conflicting wheels: none",
        "cpu with onnx (no NVIDIA",
        "cpu with torch (no NVIDIA",
    ):
        assert expected_text in output


def test_doctor_names_conflicting_wheels(tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):  # the working directory is on the command's sys.path
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    result = run_cli("doctor", tmp_path)
    assert (result.returncode, "onnxruntime and onnxruntime-gpu conflict" in result.stderr) == (1, True)


@requires_no_gpu
@pytest.mark.parametrize("command", ["train", "build MODEL", "export MODEL"])
def test_device_cuda_fails_without_a_gpu(get_fixture, tmp_path, command):
    fixture = get_fixture("plain")
    table_options = f"--nodes {fixture.tables.nodes[0].file} --edges {fixture.tables.edges[0].file}"
    arguments = command.replace("MODEL", str(fixture.model.directory))
    result = run_cli(f"{arguments} {table_options} --device cuda --out out.parquet", tmp_path)
    assert (result.returncode, "--device cuda cannot be used: no NVIDIA driver" in result.stderr) == (1, True)
    assert not list(tmp_path.iterdir())
