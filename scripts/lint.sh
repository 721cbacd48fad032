#!/usr/bin/env bash
# Checks the format of all code, lints it, and type-checks the Python that is not a test.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
cargo fmt --all --check
cargo clippy --workspace --all-targets --locked "$without_mpi" -- -D warnings
cargo clippy --workspace --all-targets --locked --features mpi -- -D warnings
wait "$tools"
"$venv/bin/ruff" check
"$venv/bin/ruff" format --check
"$venv/bin/mypy"
