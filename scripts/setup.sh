# Sourced by the other scripts, in the project's root. It installs what the build needs, and starts to install the
# tools, $venv and $promtool, which a script waits for with `wait "$tools"`. It installs only what is missing.

as_root=$([ "$(id -u)" = 0 ] || echo sudo)
missing=()
{ command -v cc && command -v c++; } >/dev/null || missing+=(build-essential)
{ command -v mpicc && command -v mpirun; } >/dev/null || missing+=(libopenmpi-dev openmpi-bin)
compgen -G '/usr/lib/llvm-*/lib/libclang.so' >/dev/null || missing+=(libclang-dev)
python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
[ -d "$HOME/.cargo/bin" ] && PATH=$PATH:$HOME/.cargo/bin
command -v cargo >/dev/null || missing+=(ca-certificates curl)
if [ ${#missing[@]} -gt 0 ]; then
    $as_root apt-get update
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y "${missing[@]}"
fi

if ! command -v cargo >/dev/null; then
    curl --proto '=https' -fsS https://sh.rustup.rs | sh -s -- -y --no-modify-path
    PATH=$PATH:$HOME/.cargo/bin
fi

venv=$PWD/target/venv
install_python() {
    rm -rf "$venv"
    # conda-forge has a PyTorch for CPUs alone, which is a tenth the size of PyPI's.
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --no-pyc --prefix "$venv" --channel conda-forge python=3.12 pip pytorch-cpu
    else
        python3 -m venv "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile -r scripts/requirements.txt
    cp scripts/requirements.txt "$venv/"
}

# Unpacked and not installed, since the package would also start a Prometheus server.
promtool=$PWD/target/promtool/usr/bin/promtool
install_promtool() {
    package=$(apt-cache show promtool 2>/dev/null | grep -q '^Filename' && echo promtool || echo prometheus)
    mkdir -p target/promtool
    (cd target/promtool && apt-get download -qq "$package" 2>/dev/null && dpkg -x ./*.deb . && rm ./*.deb)
}

# This comes first, since sudo may ask for a password.
[ -x "$promtool" ] || apt-cache show prometheus >/dev/null 2>&1 || $as_root apt-get update
{
    cmp -s scripts/requirements.txt "$venv/requirements.txt" || install_python
    [ -x "$promtool" ] || install_promtool
} &
tools=$!
# A script that fails early must not leave an install running into its next run.
trap wait EXIT

# The features of a build without MPI that compiles no dependency again; tests/stand_in/Cargo.toml says how.
without_mpi=--features=sparsemill-stand-in/mpi
