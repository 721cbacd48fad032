# shellcheck shell=bash
# Hosts that are network namespaces on a bridge, and the processes that run on them.

# Host N is nodeN, at 10.77.0.N and fd77::N. The fourth is for the Indexed Job's fourth pod.
make_hosts() {
    ip link add name switch up type bridge
    local n
    for n in 1 2 3 4; do
        ip netns add "node$n"
        ip link add name "port$n" up master switch type veth peer name eth0 netns "node$n"
        ip -n "node$n" address add "10.77.0.$n/24" dev eth0
        ip -n "node$n" address add "fd77::$n/64" dev eth0 nodad
        ip -n "node$n" link set lo up
        ip -n "node$n" link set eth0 up
        echo "10.77.0.$n node$n" >>hosts
    done
    # `on HOST COMMAND...` runs a command there. `agent` does so as ssh would: through a shell, in
    # another folder, and without the caller's variables.
    cat >bin/on <<'END'
#!/bin/sh
exec timeout 120 ip netns exec "$1" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$@"
END
    cat >bin/agent <<'END'
#!/bin/sh
host=$1
shift
cd / && exec env -i "PATH=$PATH" "HOME=$HOME" "TMPDIR=$TMPDIR" on "$host" sh -c "$*"
END
    chmod +x bin/on bin/agent
}

started=()

# start LOG HOST COMMAND...
start() {
    on "${@:2}" &>>"$1.log" &
    started+=($!)
}

# finish STATUS: every process that was started must exit with it; `any` failure will also do.
finish() {
    local pid status
    for pid in "${started[@]}"; do
        status=0
        wait "$pid" || status=$?
        [[ $status == "$1" || $1 == any && $status == [12] ]] || fail "a process exited with $status"
    done
    started=()
}
