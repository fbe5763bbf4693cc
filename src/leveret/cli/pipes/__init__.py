"""`leveret publish` and `leveret consume`, which connect shell pipelines to a broker."""
