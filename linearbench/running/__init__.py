"""From options to a record: the jobs, the one schedule and the one supervisor. No pytest."""
