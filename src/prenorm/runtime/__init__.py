"""One call: its checks, its layout, its route, and the account that `explain` gives of it."""
