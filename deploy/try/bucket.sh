#!/bin/bash
# Runs a job on hosts that share no folder, kills it, and resumes it from S3 at another size. Takes the
# path of a sparsemill, and needs SeaweedFS's `weed` on the PATH.
set -euo pipefail
# shellcheck source=deploy/try/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=deploy/try/hosts.sh
source "$(dirname "$0")/hosts.sh"

prepare() {
    command -v weed >/dev/null || fail "weed is not on the PATH"
    install_packages curl jq
}

start_store() {
    export AWS_ACCESS_KEY_ID=a-key AWS_SECRET_ACCESS_KEY=a-secret-key AWS_ENDPOINT_URL=http://10.77.0.4:8333
    mkdir store
    on node4 weed server -s3 -dir=store -ip=10.77.0.4 -master.telemetry=false -master.volumeSizeLimitMB=256 \
        -volume.max=20 -volume.minFreeSpace=0 &>store.log &
    wait_for "the bucket" on node1 curl -fs -m 5 -X PUT --aws-sigv4 aws:amz:us-east-1:s3 \
        -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$AWS_ENDPOINT_URL/runs"
}

# start_job LOG SERVERS WORKERS. Each daemon has a run folder that no other can see, and that ends with it.
# They copy theirs out in turn, as two copies that create the same file at once fail.
start_job() {
    local role at=0
    for role in scheduler $(yes server | head -n "$2") $(yes worker | head -n "$3"); do
        # shellcheck disable=SC2016
        start "$1" "node$((at++ % 3 + 1))" unshare --mount sh -c 'mount -t tmpfs tmpfs own && "$@" && flock kept cp -r own/run/. kept' - \
            sparsemill "$role" -c job.yaml --out own/run --resume --set checkpoint.url=s3://runs/job \
            --set "cluster={servers: $2, workers: $3, scheduler: '10.77.0.1:7070'}"
    done
}

resumes_at_another_size() {
    mkdir own kept
    start_job first 1 2
    wait_for "two checkpoints" grep -q 'committed the checkpoint 000002' first.log
    for node in node1 node2 node3; do ip netns pids "$node"; done | xargs kill -KILL
    finish 137
    start_job second 3 1
    finish 0
    grep -m 1 -i 'resum' second.log || fail "the job began again"
    jq -se 'map(.epoch) == [range(1; 13)] and (map(.samples) | unique | length) == 1 and .[-1].hr > 0.6' kept/metrics.jsonl ||
        fail "the epochs are not whole"
    [[ -s kept/model/model.safetensors ]] || fail "there is no model"
    ! grep -rq a-secret-key kept first.log second.log || fail "the key has leaked"
    echo "ok: killed with 1 server and 2 workers, and resumed from the bucket with 3 servers and 1 worker"
}

survives_a_full_disk() {
    mkdir small
    mount -t tmpfs -o size=16m tmpfs small
    local job=(sparsemill train -c job.yaml --out small/run --resume)
    "${job[@]}" --set train.epochs=2 &>disk.log
    head -c "$(($(df --output=avail -B1 small | tail -n 1) - 100000))" /dev/zero >small/filler
    ! "${job[@]}" &>>disk.log || fail "a full disk went unnoticed"
    grep -m 1 'No space left' disk.log || fail "no reason given"
    rm small/filler
    "${job[@]}" --set train.epochs=3 &>after.log
    grep -m 1 'end of epoch 2' after.log || fail "the earlier checkpoint is lost"
    echo "ok: a full disk is named, and costs no earlier checkpoint"
}

try() {
    make_hosts
    export SPARSEMILL_TOKEN=a-secret
    cat >job.yaml <<'END'
data: {source: demo}
train: {epochs: 12, lr: 0.01, threads: 1, device: cpu}
END
    start_store
    resumes_at_another_size
    survives_a_full_disk
}

main "$@"
