"""The arithmetic: once as plain formulas, and again, faster, for each kind of device."""
