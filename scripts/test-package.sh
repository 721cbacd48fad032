#!/usr/bin/env bash
# Builds the wheel, installs it in a fresh environment, and tests it there. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
wait "$tools"
package=$PWD/target/package-test
rm -rf "$package"
"$venv/bin/maturin" build --quiet --profile dev --features as-tested --auditwheel skip --interpreter "$venv/bin/python" --out "$package"
"$venv/bin/python" -m venv --without-pip "$package/venv"
python=$package/venv/bin/python
"$venv/bin/python" -m pip --python "$python" install --quiet --disable-pip-version-check --no-compile "$package"/*-abi3-*.whl

# So far it has only the package and PyArrow, which must be enough.
(cd "$package" && SPARSEMILL_CACHE=$package/cache "$python" -c '
import sparsemill
assert sparsemill.train("demo", {"train.epochs": 1}, progress=False).recommend(k=3).num_rows > 0
')

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
site_packages "$venv/bin/python" >"$(site_packages "$python")/tools.pth"
SPARSEMILL_TEST_PROMTOOL=$promtool "$python" -m pytest "$@"
