#!/bin/bash
# Runs jobs on three hosts, which are network namespaces on a bridge, and compares each model with
# one machine's. Takes the path of a sparsemill built with `--features mpi`.
set -euo pipefail
# shellcheck source=deploy/try/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=deploy/try/hosts.sh
source "$(dirname "$0")/hosts.sh"

prepare() {
    install_packages openmpi-bin curl jq yq
}

# The list is there only while the job runs.
server_is_at() {
    wait_for "the server in $1/cluster.json" jq -e '.[1]' "$1/cluster.json"
    local address
    address=$(jq -r '.[] | select(.role == "server").address' "$1/cluster.json")
    [[ $address == "$2":* && $address != *:0 ]] || fail "the server is at $address, not at $2"
}

# start_daemons RUN SCHEDULER [SERVER'S FLAG]...
start_daemons() {
    local flags=(-c job.yaml --out "$1" --set "cluster.scheduler='$2:7070'")
    start "$1" node3 sparsemill worker "${flags[@]}"
    start "$1" node2 sparsemill server "${flags[@]}" "${@:3}"
    start "$1" node1 sparsemill worker "${flags[@]}"
    start "$1" node1 sparsemill scheduler "${flags[@]}"
}

# by_hand RUN SCHEDULER SERVER [SERVER'S FLAG]...
by_hand() {
    start_daemons "$1" "$2" "${@:4}"
    server_is_at "$1" "$3"
    finish 0
    same_model "$1" ps "daemons by hand, the scheduler at $2 and the server at $3"
}

through_mpirun() {
    local hosts='[{host: node1, workers: 1}, {host: node2, servers: 1}, {host: node3, workers: 1}]'
    start "hosts-$1" node1 env "OMPI_MCA_plm_rsh_agent=$PWD/bin/agent" OMPI_MCA_mpi_yield_when_idle=1 \
        sparsemill train -c job.yaml --out "hosts-$1" --set "cluster.mode=$1" --set "cluster.hosts=$hosts"
    server_is_at "hosts-$1" 10.77.0.2
    finish 0
    same_model "hosts-$1" "$1" "cluster.hosts through mpirun, in $1 mode"
}

no_token_is_refused() {
    start open node1 sparsemill scheduler -c job.yaml --out open --set cluster.scheduler=10.77.0.1:7070
    finish any
    grep -m 1 'beyond loopback' open.log || fail "no reason given"
    echo "ok: listening beyond loopback with no token is refused"
}

loopback_is_refused() {
    start_daemons refused 10.77.0.1 --listen 127.0.0.1:0
    finish any
    grep -m 1 'is at 127.0.0.1:.*cannot reach; give it --listen' refused.log || fail "no reason given"
    echo "ok: a server on loopback is refused"
}

manifest() {
    yq -r "select(.kind == \"$1\") | $2" "$deploy/kubernetes.yaml"
}

# is_serving HOST PORT: the kubelet's probe, an empty HealthCheckRequest whose answer is SERVING.
is_serving() {
    [[ $(printf '\0\0\0\0\0' | on "$1" curl -s --max-time 5 --http2-prior-knowledge --data-binary @- \
        -H 'content-type: application/grpc' -H 'te: trailers' \
        "http://$1:$2/grpc.health.v1.Health/Check" | od -An -tx1) == ' 00 00 00 00 02 08 01' ]]
}

# Each pod has the manifest's arguments, variables, user and volumes, and is process 1 in a root that
# is read-only. Pod 0 and its name come last.
indexed_job() {
    local pod=.spec.template.spec args variables user port name index path
    mapfile -t args < <(manifest Job "$pod.containers[0].args[]")
    mapfile -t variables < <(manifest Job "$pod.containers[0].env[] | .name + \"=\" + (.value // \"a-secret\")")
    user=$(manifest Job "$pod.securityContext.runAsUser")
    port=$(manifest Job "$pod.containers[0].livenessProbe.grpc.port")
    name=$(manifest Job ".metadata.name + \"-0.\" + $pod.subdomain")
    [[ $(manifest Job '.spec | .completions == 4 and .parallelism == 4') == true ]] || fail "not 4 pods"

    mkdir image claim
    mount -t tmpfs -o mode=755 tmpfs image
    mkdir image/{config,runs,proc}
    for path in usr lib lib64 etc dev; do
        [[ -d /$path ]] || continue
        mkdir "image/$path"
        mount --rbind "/$path" "image/$path"
    done
    cp bin/sparsemill image/
    manifest ConfigMap '.data["job.yaml"]' >image/config/job.yaml
    chown "$user" claim
    mount --bind claim image/runs
    mount -o remount,ro image

    for index in 3 2 1 0; do
        if ((index == 0)); then
            wait_for "worker 0's probe" is_serving node3 "$port"
            wait_for "worker 1's probe" is_serving node4 "$port"
            echo "10.77.0.1 $name" >>hosts
        fi
        start pods "node$((index + 1))" \
            unshare --pid --kill-child --root image --mount-proc --setuid "$user" --setgid "$user" \
            env -i "${variables[@]}" "JOB_COMPLETION_INDEX=$index" /sparsemill "${args[@]}"
    done
    wait_for "the scheduler's probe" is_serving node1 "$port"
    wait_for "the server's probe" is_serving node2 "$port"
    server_is_at claim/demo 10.77.0.2
    finish 0
    # The manifest's job is asp, so its bits vary.
    tail -n 1 claim/demo/metrics.jsonl | jq -e '.hr > 2 * .popularity_hr' >/dev/null ||
        fail "the Indexed Job learnt too little"
    [[ -s claim/demo/model/model.safetensors ]] || fail "the Indexed Job left no model"
    echo "ok: the Indexed Job's command, with every pod answering its probe"
}

try() {
    mpirun --version | sed -n 1p
    make_hosts
    train_references ps hybrid
    no_token_is_refused
    export SPARSEMILL_TOKEN=a-secret
    by_hand ipv4 10.77.0.1 10.77.0.2 --listen 0.0.0.0:0
    by_hand ipv6 '[fd77::1]' '[fd77::2]' --listen '[::]:0'
    by_hand names node1 node2 --listen 0.0.0.0:0 --advertise node2:0
    loopback_is_refused
    unset SPARSEMILL_TOKEN
    through_mpirun ps
    through_mpirun hybrid
    indexed_job
}

main "$@"
