"""The cases. None names a vendor, and each runs on every backend."""
