"""Options, from Python arguments, flags and config files to each part's config."""
