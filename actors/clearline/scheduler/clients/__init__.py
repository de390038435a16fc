"""Work that is no job: clients' models, their leases, and pipelines."""
