"""One file an op: its public function, its validator, its outputs, its backward and its FLOP count."""
