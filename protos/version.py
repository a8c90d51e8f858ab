"""The release, for `--version` and the doors."""

VERSION = "0.1.0"
