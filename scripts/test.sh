#!/usr/bin/env bash
# Installs what the tests need on Debian or Ubuntu, and runs them all. Arguments go to `cargo test`.
set -euo pipefail
if [ -n "${SPARSEMILL_TEST_DATA:-}" ]; then
    SPARSEMILL_TEST_DATA=$(realpath -e "$SPARSEMILL_TEST_DATA")
fi
cd "$(dirname "$0")/.."
source scripts/setup.sh
export SPARSEMILL_TEST_PYTHON=$venv/bin/python SPARSEMILL_TEST_PROMTOOL=$promtool
# SeaweedFS is the S3 server of the tests. Without micromamba they report themselves as skipped.
if [ -z "${SPARSEMILL_TEST_WEED:-}" ] && command -v micromamba >/dev/null; then
    export SPARSEMILL_TEST_WEED=$PWD/target/seaweedfs/bin/weed
fi
# Many tests wait out a timeout, and others use the cores meanwhile.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(nproc) + 4))}
cargo test --workspace --locked --features mpi --no-run "$@"
wait "$tools"
if [ -n "${SPARSEMILL_TEST_WEED:-}" ] && [ ! -x "$SPARSEMILL_TEST_WEED" ]; then
    micromamba create --quiet --yes --prefix "$PWD/target/seaweedfs" --channel conda-forge seaweedfs
fi
cargo test --workspace --locked --features mpi --no-fail-fast "$@"
scripts/test-package.sh --quiet

# What only a build without MPI does. It trains nothing, so the crates that are built again need no optimising.
shopt -s nullglob
unoptimised=()
for folder in worker models/*/; do
    unoptimised+=(--config "profile.dev.package.sparsemill-$(basename "$folder").opt-level=0")
done
cargo test --workspace --locked "$without_mpi" "${unoptimised[@]}" --test product without_mpi
