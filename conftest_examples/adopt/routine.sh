#!/bin/sh
# A vendor's routine, on a copy of a suite that has no markers. With real cards, leave out --hw-simulate.
set -u
copy=$(mktemp -d) && cp "$(dirname "$0")"/*.py "$(dirname "$0")/pytest.ini" "$copy" && cd "$copy" || exit 2
trap 'rm -rf "$copy"' EXIT

run_tests() {
    pytest -q --tb=no --device=cpu,npu --hw-simulate=npu --hw-device-param=device --hw-report=run.json "$@"
    echo "exit status $?"
}

echo "== 1. The first run fails, at one line of the library."
run_tests
echo "== 2. Its failures go into a file."
hwmatrix known known.txt run.json && cat known.txt
echo "== 3. Now the run is green."
run_tests --hw-known=known.txt
echo "== 4. Once the library is fixed, the entries fail the run."
sed 's/\[-1\])  #.*/[-1], device=image.device)/' tinyvision.py > fixed && mv fixed tinyvision.py
run_tests --hw-known=known.txt
echo "== 5. They are removed, and the run is green again."
hwmatrix known known.txt run.json
run_tests --hw-known=known.txt
