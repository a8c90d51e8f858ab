#!/usr/bin/env bash
# Installs the checkout on a node of a `ray up` cluster. With `head`, also draws the API key, once.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

line=". '$here/environment.sh'"
grep -qxF "$line" ~/.bashrc 2>/dev/null || printf '\n%s\n' "$line" >>~/.bashrc
# shellcheck source=environment.sh
. "$here/environment.sh"

"$here/../../scripts/setup"

if [ "${1:-}" = head ] && [ ! -s ~/.lockstep/api-key ]; then
  umask 077
  mkdir -p ~/.lockstep
  python -c 'import secrets; print(secrets.token_hex(24))' >~/.lockstep/api-key
fi
