"""Does a layer compute what its reference does? Probes, oracles, trials and verdicts."""
