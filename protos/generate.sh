#!/usr/bin/env bash
# Writes the stubs of the .proto files to OUTPUT_DIRECTORY, the first argument (default: this directory).
set -euo pipefail
proto_directory=$(cd "$(dirname "$0")" && pwd)
output_directory=${1:-$proto_directory}
python -m grpc_tools.protoc -I "$proto_directory" \
    --python_out="$output_directory" --mypy_out=quiet:"$output_directory" \
    "$proto_directory"/nodekin_protos/*.proto
