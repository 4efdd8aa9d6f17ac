"""Real processes for a test to limit or kill. They are forked, since importing torch is slow."""

import itertools
import multiprocessing
import os
import resource
import signal
import sys

import torch

FORKS = multiprocessing.get_context("fork")
NOBODY = 65534


def start(job, *arguments):
    def run():
        torch.set_num_threads(1)  # The parent's threads are not in the child.
        user = os.getuid()
        try:
            job(*arguments)
        finally:  # After `give_up_root`, coverage could not write its data at the exit.
            os.seteuid(user)

    process = FORKS.Process(target=run, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    return process.exitcode


def passes(job, *arguments):
    """Whether `job` ends without an error in a process of its own. pytest shows its traceback."""
    return exit_code(start(job, *arguments)) == 0


def is_killed(job, *arguments):
    code = exit_code(start(job, *arguments))
    assert code in (0, -signal.SIGKILL)
    return code != 0


def countdown(steps):
    """A function that kills this process when it is called once more than `steps` times."""
    calls = itertools.count()
    return lambda: next(calls) == steps and os.kill(os.getpid(), signal.SIGKILL)


def die_at_file_operation(number):
    step, events = countdown(number), ("open", "os.mkdir", "os.rename", "os.remove", "os.chmod")
    sys.addaudithook(lambda event, _: event in events and step())


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def give_up_root():
    """Permissions do not bind root."""
    if os.getuid() == 0:
        os.setgid(NOBODY)
        os.setresuid(NOBODY, NOBODY, 0)
