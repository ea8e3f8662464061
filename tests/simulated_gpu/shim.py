"""Builds and loads shim.cpp. Run as a script, it exits with the reason where that cannot be done."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")
CONSTRAINTS = SOURCE.parents[2] / "constraints.txt"


def why_unavailable():
    """The device rests on torch's private interfaces, so it is offered only for the versions that it has run with."""
    if sys.platform != "linux":
        return "it needs Linux"
    if not shutil.which("g++"):
        return "it needs g++"
    tested = re.search(r"(?m)^torch==(\d+\.\d+)", CONSTRAINTS.read_text())[1]
    oldest = re.search(r'"torch>=(\d+\.\d+)', CONSTRAINTS.with_name("pyproject.toml").read_text())[1]
    installed = distribution("torch").version
    if not installed.startswith((f"{tested}.", f"{oldest}.")):
        return f"it needs torch {oldest} or {tested}, and this is {installed}"
    return None


def build():
    """The library's path. It is compiled once for each installation of torch."""
    installed = distribution("torch")
    torch = Path(installed.locate_file("torch"))
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{torch} {installed.version}".encode()).hexdigest()
    library = SOURCE.parent / "__pycache__" / f"shim-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        compiler = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
        linker = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run([*compiler, SOURCE, "-o", unfinished, *linker], check=True)
        unfinished.replace(library)
    return library


def load():
    library = ctypes.PyDLL(build())
    library.label_as_cuda.argtypes = ctypes.c_void_p, ctypes.c_int
    library.remove_label.argtypes = (ctypes.c_void_p,)
    return library


if __name__ == "__main__":
    if reason := why_unavailable():
        sys.exit(f"The simulated GPU cannot run here: {reason}.")
    build()
