#!/bin/sh
# Usage: [TEST_SEED=N] seeded.sh COMMAND...
# Runs the command with the seed as its last argument. CTest shows the output only of a test that fails or times out.
set -- "$@" "${TEST_SEED:-1}"
echo "To repeat: $*"
exec "$@"
