#!/usr/bin/env bash
# Installs patchloom outside the checkout, from a wheel and from a git URL, and runs the main job there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PATCHLOOM_CACHE=$scratch/cache
unset PYTHONPATH

"${PYTHON:-python3}" -m venv env
pip() { env/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
photos() { env/bin/patchloom predict "$root/tests/models/1-image" "$root/docs/pictures" --precision float32 | cut -d, -f1-3; }

pip wheel --no-deps --wheel-dir wheels "$root"
pip install --no-compile --constraint "$root/constraints.txt" wheels/*.whl
env/bin/patchloom demo --out demo | tail -n 1 | grep ALARM
photos > openvino.csv

pip uninstall --yes patchloom openvino
git init --quiet clone  # of the working tree, which need not be committed
cp -r "$root"/{pyproject.toml,README.md,LICENSE,.gitignore,src} clone
git -C clone add --all
git -C clone -c user.name=test -c user.email=test@example.com commit --quiet --message test
pip install --no-deps "git+file://$scratch/clone"
env/bin/patchloom predict demo/model demo/pump20_outer_race.parquet --per case | grep ",outer_race,"
photos | diff - openvino.csv

env/bin/patchloom export demo/detector --out detector.onnx
env/bin/patchloom export demo/model --out model.onnx
env/bin/python -c "import pandas; pandas.read_parquet('demo/pump1_outer_race.parquet').to_csv('pump.csv', index=False)"
"${PYTHON:-python3}" -m venv edge
edge/bin/python -m pip --quiet --disable-pip-version-check install --no-compile --requirement "$root/edge.txt"
edge/bin/python -m pip --quiet --disable-pip-version-check install --no-deps wheels/*.whl
if edge/bin/python -c "import torch" 2>/dev/null; then exit 1; fi
edge/bin/patchloom predict model.onnx demo/pump20_outer_race.parquet --per case | grep ",outer_race,"
edge/bin/patchloom stream detector.onnx --state state < pump.csv > edge.jsonl
grep --quiet '"alarm": true' edge.jsonl
env/bin/patchloom stream demo/detector < pump.csv | cut -d, -f1,2,4 | diff - <(cut -d, -f1,2,4 edge.jsonl)
echo "A wheel and a git URL both install and run, with and without OpenVINO. Exported files run without torch."
