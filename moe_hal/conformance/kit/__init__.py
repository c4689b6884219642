"""What the cases are written with: the backend under test, guarded memory, inputs, and bounds."""
