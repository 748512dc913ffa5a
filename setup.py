"""Builds the launcher, and copies kernels, spaces and lookup files into the package as data."""

import shutil
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithData(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        data = Path(self.build_lib, "tuner", "data")
        shutil.rmtree(data, ignore_errors=True)
        shutil.copytree("kernels", data / "kernels")
        shutil.copytree("search_spaces", data / "search_spaces")
        (data / "results").mkdir()
        for lookup in Path("results").glob("*.json"):
            shutil.copy(lookup, data / "results")


launcher = Pybind11Extension(
    "tuner.backends.launcher",
    ["tuner/backends/launcher.cpp"],
    depends=["tuner/backends/driver.h", "tuner/backends/signature.h"],
    libraries=["dl"],
    cxx_std=17,
)
setup(ext_modules=[launcher], cmdclass={"build_py": BuildWithData})
