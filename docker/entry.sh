#!/bin/bash
# The entry point of every container: entry.sh secrets | node | search [ARGS] | dashboard
set -euo pipefail

SECRETS=${SECRETS:-/secrets}
NODES=${NODES:-node1,node2}
STORAGE=${STORAGE:-postgresql+psycopg2://optuna@db/optuna}
app=$(cd "$(dirname "$0")/.." && pwd)
# The driver reads the password from this file, which keeps it off command lines.
export PGPASSFILE=$SECRETS/pgpass

role=${1:-}
shift || true
case $role in
secrets)
    # Made on first start, so that the image holds none. The last file marks them complete.
    [[ -e $PGPASSFILE ]] && exit 0
    umask 077
    for key in client host; do
        rm -f "$SECRETS/$key"
        ssh-keygen -q -t ed25519 -N "" -f "$SECRETS/$key"
    done
    echo "* $(cat "$SECRETS/host.pub")" >"$SECRETS/known_hosts"
    python -c "import secrets; print(secrets.token_hex())" >"$SECRETS/password"
    # PostgreSQL's container reads it as another user. Only these containers mount the volume.
    chmod 644 "$SECRETS/password"
    echo "*:*:*:*:$(cat "$SECRETS/password")" >"$PGPASSFILE"
    ;;
node)
    exec /usr/sbin/sshd -D -e -f /dev/null -p 2222 -h "$SECRETS/host" \
        -o "AuthorizedKeysFile=$SECRETS/client.pub" -o AuthenticationMethods=publickey \
        -o StrictModes=no -o PidFile=none
    ;;
search)
    export HYDRA_LAUNCHER_EXTRA_ARGS="-p 2222 -i $SECRETS/client -o BatchMode=yes \
-o ConnectionAttempts=30 -o UserKnownHostsFile=$SECRETS/known_hosts"
    exec mpiexec -launcher ssh -hosts "$NODES" -ppn 1 \
        "$(command -v python)" -m mpi4py "$app/examples/chainermn_digits.py" --storage "$STORAGE" "$@"
    ;;
dashboard)
    exec optuna-dashboard "$STORAGE" --host 0.0.0.0 --port 8080
    ;;
*)
    echo "usage: $0 secrets | node | search [ARGS] | dashboard" >&2
    exit 2
    ;;
esac
