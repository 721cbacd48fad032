# shellcheck shell=bash
# What the scripts in this folder share. They need Debian, and root.
set -euo pipefail

# shellcheck disable=SC2034
deploy=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# Installs those of the Debian packages that are missing.
install_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    timeout 300 apt-get update -qq
    DEBIAN_FRONTEND=noninteractive timeout 600 \
        apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Calls the script's `prepare`, and then its `try` in a temporary folder, within namespaces that have
# no route outside and whose processes and mounts all end with it.
main() {
    if [[ ${1-} == --inside ]]; then
        cd "$2"
        isolate
        try
        return
    fi
    [[ $# == 1 && -f $1 && -x $1 ]] || fail "usage: $0 PATH/TO/sparsemill"
    ((EUID == 0)) || fail "making namespaces takes root"
    folder=$(mktemp -d)
    trap clean_up EXIT
    chmod 755 "$folder"
    install -D "$1" "$folder/bin/sparsemill"
    install_packages iproute2
    prepare
    timeout --signal=KILL 600 unshare --net --mount --uts --ipc --pid --mount-proc --kill-child \
        env -i "PATH=$folder/bin:$PATH" "HOME=$folder" bash "$0" --inside "$folder" &
    if ! wait $!; then
        tail -n 20 -v "$folder"/*.log >&2
        exit 1
    fi
}

# timeout leads a process group, which holds the namespaces' first process.
clean_up() {
    local pid
    for pid in $(jobs -pr); do
        kill -KILL -- "-$pid" || true
    done
    wait 2>/dev/null
    rm -rf "$folder"
}

isolate() {
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    mkdir -m 1777 tmp
    export TMPDIR=$PWD/tmp
    hostname trial
    echo "127.0.0.1 localhost trial" >hosts
    printf '%s: files\n' passwd group hosts >nsswitch.conf
    mount --bind hosts /etc/hosts
    mount --bind nsswitch.conf /etc/nsswitch.conf
    ip link set lo up
}

# wait_for WHAT COMMAND...
wait_for() {
    local deadline=$((SECONDS + 60))
    until "${@:2}" &>/dev/null; do
        ((SECONDS < deadline)) || fail "gave up waiting for $1"
        sleep 0.1
    done
}

# Writes job.yaml, which gives the same bits wherever it runs, and trains it on one machine into a
# folder named for each mode given.
train_references() {
    cat >job.yaml <<'END'
data: {source: demo}
train: {epochs: 2, threads: 1, device: cpu}
cluster: {servers: 1, workers: 2, consistency: bsp}
END
    local mode
    for mode; do
        timeout 120 sparsemill train -c job.yaml --out "$mode" --set "cluster.mode=$mode" &>"$mode.log"
    done
}

# same_model RUN REFERENCE WHAT
same_model() {
    cmp {"$1","$2"}/model/model.safetensors || fail "$3: the model is not that of one machine"
    echo "ok: $3"
}
