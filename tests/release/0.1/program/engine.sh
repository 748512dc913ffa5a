# A program whose metric depends on its build alone, so that every machine finds the same winner.
# The build with 64 tiles has the best metric and fails its own test.
set -eu
[ "$1" != build ] || echo "$3 $4" >"$2/flags"
read -r tiles nstages <"$2/flags"
case $1 in
selftest) [ "$tiles" != 64 ] ;;
bench) printf 'flash attention: on\nnps: %d.5\n' $((100 * tiles + 70 * nstages)) ;;
esac
