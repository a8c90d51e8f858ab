# shellcheck shell=bash
# The environment of every command that `ray up` runs on a node. install.sh adds it to ~/.bashrc.
export LOCKSTEP_VENV=~/lockstep-venv
export PATH=$LOCKSTEP_VENV/bin:$PATH

# The address at which SSH reached this node, so that a host with several uses the private one.
read -r _ _ LOCKSTEP_NODE_IP _ <<<"${SSH_CONNECTION:-}"
export LOCKSTEP_NODE_IP

if [ -r ~/.lockstep/api-key ]; then
  LOCKSTEP_API_KEY=$(cat ~/.lockstep/api-key)
  export LOCKSTEP_API_KEY
fi

# With tenants, only this key may change the cluster through the doors.
if [ -r ~/.lockstep/admin-key ]; then
  LOCKSTEP_ADMIN_KEY=$(cat ~/.lockstep/admin-key)
  export LOCKSTEP_ADMIN_KEY
fi

# Without a size, Ray never rotates an actor's log.
export RAY_ROTATION_MAX_BYTES=33554432 RAY_ROTATION_BACKUP_COUNT=2
# Ray's default of 15 puts the ranks behind every other process.
export RAY_worker_niceness=0
# When any program fills a node's memory, Ray would kill the supervisor, and with it the cluster.
export RAY_memory_monitor_refresh_ms=0 RAY_worker_oom_score_adjustment=0
# `ray start` posts one report even when reports are off, unless it has nowhere to post.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=

# Each client's connection takes a descriptor in the router.
ulimit -Sn "$(ulimit -Hn)"
