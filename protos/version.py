"""The release, for `--version` and the doors."""

VERSION = "0.2.0"
