"""Times many kinds of call, to find those that are furthest from what the machine can do."""
