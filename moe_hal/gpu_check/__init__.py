"""`moe-hal gpu-check`: a smoke test, the benchmark and the suite, for a card that is only to be had for minutes."""
