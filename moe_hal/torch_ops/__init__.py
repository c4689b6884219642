"""The torch ops behind the public operators: schemas, fakes and gradients, written once for every backend."""
