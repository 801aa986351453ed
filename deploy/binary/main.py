"""The worker binary: the usual command line, with `worker` as its one command."""

import multiprocessing

if __name__ == "__main__":
    # A spawned DataLoader process runs this same executable, and must not reach the command line.
    multiprocessing.freeze_support()

    from fedstride import cli

    cli.fedstride.commands = {"worker": cli.fedstride.commands["worker"]}
    cli.fedstride.help = "A fedstride worker that needs no Python on its host."
    cli.main()
