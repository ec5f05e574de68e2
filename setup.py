"""Builds the native launcher with CMake. Everything else is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        settings = {
            "CMAKE_BUILD_TYPE": "Debug" if self.debug else "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": nanobind.cmake_dir(),
        }
        configure = ["cmake", "-G", "Ninja", "--fresh", "-S", str(Path(__file__).parent)]
        configure += ["-B", self.build_temp, *(f"-D{k}={v}" for k, v in settings.items())]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    ext_modules=[Extension("wave_lang._runtime._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
