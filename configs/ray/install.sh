#!/usr/bin/env bash
# Installs the checkout on a node of a `ray up` cluster. With `head`, also draws the API key, once.
# With `head admin-key`, draws the admin key too.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

line=". '$here/environment.sh'"
grep -qxF "$line" ~/.bashrc 2>/dev/null || printf '\n%s\n' "$line" >>~/.bashrc
# shellcheck source=environment.sh
. "$here/environment.sh"

"$here/../../scripts/setup"

if [ "${1:-}" = head ]; then
  umask 077
  mkdir -p ~/.lockstep
  for key in api-key "${@:2}"; do
    if [ ! -s ~/.lockstep/"$key" ]; then
      python -c 'import secrets; print(secrets.token_hex(24))' >~/.lockstep/"$key"
    fi
  done
fi
