# Sourced by scripts/tune and scripts/test. `set_up ARGUMENTS` prepares .venv; see environment.py.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")

set_up() {
  local python
  for python in python3 python python3.{14,13,12,11}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$python" "$root/scripts/environment.py" "$@" >&2 # standard output is for results
      return
    fi
  done
  echo "Error: Python 3.11 or later was not found; install it and put it on PATH" >&2
  return 1
}
