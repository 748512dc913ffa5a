"""An object for child processes to host. It imports little, so that they start quickly."""

import ctypes
import os
import subprocess
import sys


class Errands:
    def __init__(self, total=0):
        self.total = int(total)

    def add(self, number):
        self.total += number
        return self.total

    def has_imported(self, module):
        return module in sys.modules

    def fail(self, error):
        raise error

    def crash(self):
        print("about to crash", flush=True)
        ctypes.string_at(0)

    def hang(self):
        ctypes.PyDLL(None).pause()  # holds the interpreter's lock, as a hung kernel would

    def start_helper(self):
        self.helper = subprocess.Popen(["sleep", "100"])
        return os.getpid(), self.helper.pid
