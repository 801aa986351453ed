"""The worker binary: the usual command line, with only a site's commands."""

import multiprocessing

if __name__ == "__main__":
    # A spawned DataLoader process runs this same executable, and must not reach the command line.
    multiprocessing.freeze_support()

    from fedstride import cli

    names = "worker", "key", "pending", "approve", "reject", "audit", "check"
    cli.fedstride.commands = {name: cli.fedstride.commands[name] for name in names}
    cli.fedstride.help = "A fedstride worker that needs no Python on its host."
    cli.main()
