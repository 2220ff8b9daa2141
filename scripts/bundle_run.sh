#!/usr/bin/env bash
# A bundle's ./run. It installs nothing, and uses the python3 on PATH.
set -euo pipefail
root=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
export PATH=$root/bin:$PATH PYTHONPATH=$root:$root/client/python/src${PYTHONPATH:+:$PYTHONPATH}

command=${1:-}
shift || true
case $command in
  serve) exec ternd "$@" ;;
  python) exec python3 "$@" ;;
  demo) exec python3 -m examples.demo "$@" ;;
  bench) exec python3 -m bench "$@" ;;
  parity) exec python3 -m pytest --verbose --capture=no "$root/tests/parity" "$@" ;;
  test)
    for program in "$root"/bin/*_test*; do "$program"; done
    exec python3 -m pytest "$root/tests/python" "$@"
    ;;
  *)
    echo "Usage: ./run demo | test | serve | python | parity | bench [arguments]" >&2
    exit 2
    ;;
esac
