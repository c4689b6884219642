"""`python -m moe_hal` is `moe-hal`."""

from moe_hal.cli import main

if __name__ == "__main__":
    main()
