#!/usr/bin/env bash
# Installs what the tests need on Debian or Ubuntu, and runs them all. Arguments go to `cargo test`.
set -euo pipefail
if [ -n "${SPARSEMILL_TEST_DATA:-}" ]; then
    SPARSEMILL_TEST_DATA=$(realpath -e "$SPARSEMILL_TEST_DATA")
fi
cd "$(dirname "$0")/.."
source scripts/setup.sh
export SPARSEMILL_TEST_PYTHON=$venv/bin/python SPARSEMILL_TEST_PROMTOOL=$promtool
# Many tests wait out a timeout, and others use the cores meanwhile.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(nproc) + 4))}
cargo test --workspace --locked --features mpi --no-run "$@"
wait "$tools"
cargo test --workspace --locked --features mpi --no-fail-fast "$@"

# What only a build without MPI does. It trains nothing, so the crates that are built again need no optimising.
shopt -s nullglob
unoptimised=()
for folder in worker models/*/; do
    unoptimised+=(--config "profile.dev.package.sparsemill-$(basename "$folder").opt-level=0")
done
cargo test --workspace --locked "$without_mpi" "${unoptimised[@]}" --test product without_mpi
