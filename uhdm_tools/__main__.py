"""`python -m uhdm_tools`, which is also how torchrun starts training."""

from uhdm_tools.cli.main import main

if __name__ == "__main__":
    main()
