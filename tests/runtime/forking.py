"""A program that forks at awkward moments. It fails unless every fork is served rightly."""

import os
import signal
import threading
import time
from pathlib import Path

import torch

import tuner

attention = tuner.attention
torch.set_num_threads(1)
QUERY = torch.randn(2, 4, 70, 8)
EXPECTED = torch.softmax(QUERY @ QUERY.mT / 8**0.5, -1) @ QUERY


def is_served():
    output = attention(QUERY, QUERY, QUERY, kernel="cpu")
    is_ours = tuner.explain(QUERY, QUERY, QUERY, kernel="cpu").kernel == "cpu"
    return is_ours and torch.allclose(output, EXPECTED, atol=1e-5)


def fork(gate):
    if (process := os.fork()) == 0:
        os.read(gate, 1)
        signal.alarm(60)
        os._exit(not is_served())
    return process


def main():
    gate, opener = os.pipe()
    answers, forks = [], []
    thread = threading.Thread(target=lambda: answers.append(is_served()))
    thread.start()
    for sign in ("attention-tuner-*", "cache/binaries/[!.]*"):  # of the compile, and of the check
        while thread.is_alive() and not any(Path().glob(sign)):
            time.sleep(0.002)
        forks.append(fork(gate))
    thread.join()  # the forks, which are alive, must not hold it up

    torch.set_num_threads(2)
    answers.append(is_served())
    forks.append(fork(gate))  # after OpenMP has started its threads
    answers.append(is_served())

    os.write(opener, bytes(len(forks)))
    assert answers == [True] * 3
    assert [os.waitpid(process, 0)[1] for process in forks] == [0] * len(forks)


if __name__ == "__main__":
    main()
