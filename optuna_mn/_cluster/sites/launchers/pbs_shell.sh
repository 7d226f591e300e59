#!/bin/sh
# pbs_shell.sh HOST WORD...: mpiexec writes a line for a shell, and pbs_tmrsh starts none.
host=$1
shift
exec pbs_tmrsh "$host" /bin/sh -c "$*"
