"""`python -m upweight` is the `upweight` command."""

from upweight.cli import run_process

if __name__ == "__main__":
    run_process()
