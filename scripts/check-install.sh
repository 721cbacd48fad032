#!/usr/bin/env bash
# Installs the last commit with `cargo install --git`, with pip, and from the packaged crates. Each install's
# programs then run a cluster job from an empty folder. Arguments go to `cargo install`.
set -euo pipefail
cd "$(dirname "$0")/.."
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target/install}")
export CARGO_TARGET_DIR
scratch=$(mktemp -d)
daemons=()
trap 'kill "${daemons[@]}" 2>/dev/null || true; rm -rf "$scratch"' EXIT

run_jobs() {
    local bin=$scratch/$1/bin port=$((20000 + RANDOM % 10000)) role pid run
    cd "$(mktemp -d -p "$scratch")"
    export SPARSEMILL_CACHE=$PWD/cache SPARSEMILL_TOKEN=check-install-$RANDOM-$RANDOM
    timeout 300 "$bin/sparsemill" train --out whole --set 'cluster={servers: 2, workers: 2}' --set train.epochs=3
    for role in scheduler server worker; do
        timeout 300 "$bin/sparsemill-$role" --out apart --set "cluster={workers: 1, scheduler: '127.0.0.1:$port'}" \
            --set train.epochs=3 &
        daemons+=($!)
    done
    for pid in "${daemons[@]}"; do wait "$pid"; done
    daemons=()
    for run in whole apart; do
        # On this data, popularity alone scores under 0.2.
        "$bin/sparsemill" eval "$run" --json | grep -E '"hr":0\.[4-9]'
    done
    echo "ok: installed from $1"
}

cargo install --locked --git "file://$PWD" --rev "$(git rev-parse HEAD)" --root "$scratch/git" "$@" sparsemill
git clone --quiet . "$scratch/clone"
run_jobs git

python3 -m venv "$scratch/pip"
"$scratch/pip/bin/pip" install --quiet "git+file://$scratch/clone"
run_jobs pip

cd "$scratch/clone"
rm -f "$CARGO_TARGET_DIR"/package/*.crate
cargo package --workspace --exclude sparsemill-stand-in --exclude sparsemill-python --locked --no-verify
mkdir "$scratch/unpacked" "$scratch/.cargo"
cd "$scratch/unpacked"
for crate in "$CARGO_TARGET_DIR"/package/*.crate; do tar xf "$crate"; done
# The internal crates are in no registry yet, so the unpacked ones stand in for it.
for folder in sparsemill-[a-z]*; do
    echo "patch.crates-io.${folder%-*}.path = '$PWD/$folder'"
done >"$scratch/.cargo/config.toml"
cd sparsemill-[0-9]*
cargo update --workspace
cargo install --locked --path . --root "$scratch/crates" "$@"
run_jobs crates
