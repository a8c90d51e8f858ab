"""Who may come in: the API key and TLS, as both doors use them."""
