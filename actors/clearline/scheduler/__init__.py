"""The scheduler: the ledger's only writer, and the supervisor of every other actor."""
