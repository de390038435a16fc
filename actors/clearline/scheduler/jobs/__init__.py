"""The steps of a job's life, from its admission until its rows are pruned."""
