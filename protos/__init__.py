"""The vocabulary that every layer speaks: value types, `.proto` files and their stubs."""
